package watchgate

import (
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	pb "watchgate/watchgatev1"
)

func TestAReconnectRestoresWhatIsLeftOfEachLease(t *testing.T) {
	r, start := newReferences(), time.Now()
	for name, lease := range map[string]time.Duration{"short": 2 * time.Second, "long": 10 * time.Second} {
		query := mustResolve(t, Query{Resource: "cm", Name: name})
		r.apply(change{Observer{Name: "o"}, pb.Mode_MODE_ADD, []*resolved{query}, lease}, nil, start)
	}
	left := r.remaining(start.Add(3 * time.Second))
	if len(left) != 1 || left[0].queries[0].Name != "long" || left[0].lease != 7*time.Second {
		t.Errorf("restored %+v", left)
	}
	if event, _ := r.unread.pop(); event.Type != Expired || event.References[0].Name != "short" {
		t.Errorf("got %+v", event)
	}
}

func TestALargeReplacementIsSplitWithoutUndoingItself(t *testing.T) {
	many := slices.Repeat([]*resolved{mustResolve(t, Query{Resource: "cm", Name: strings.Repeat("n", 50)})}, 100_000)
	var modes []pb.Mode
	total := 0
	for _, part := range (change{mode: pb.Mode_MODE_REPLACE, queries: many}).split() {
		modes, total = append(modes, part.mode), total+len(part.queries)
	}
	if !slices.Equal(modes, []pb.Mode{pb.Mode_MODE_REPLACE, pb.Mode_MODE_ADD, pb.Mode_MODE_ADD}) || total != len(many) {
		t.Errorf("got %v with %d references", modes, total)
	}
}

func TestALongQueueKeepsTheNewestOfEachAndForgetsOnRequest(t *testing.T) {
	queue := newReferences().unread
	for n := range 10_000 {
		for _, name := range []string{"a", "b", "c"} {
			queue.push(TrackEvent{Observer: Observer{Name: name}, Condition: Condition{Message: strconv.Itoa(n)}})
		}
	}
	queue.forget(Observer{Name: "b"})
	last, count := map[string]string{}, 0
	for event, ok := queue.pop(); ok; event, ok = queue.pop() {
		last[event.Observer.Name] = event.Condition.Message
		count++
	}
	if count > mostUnmerged || len(last) != 2 || last["a"] != "9999" || last["c"] != "9999" || len(queue.newest) != 0 {
		t.Errorf("read %d events, ending with %v", count, last)
	}
}
