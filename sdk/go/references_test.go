package watchgate

import (
	"context"
	"strconv"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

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

func TestReadsNeedTheHighestVersionUntilARelist(t *testing.T) {
	r, observer, query := newReferences(), Observer{Name: "o"}, mustResolve(t, Query{Resource: "cm", Name: "a"})
	r.apply(change{observer, pb.Mode_MODE_ADD, []*resolved{query}, 0}, nil, time.Now())
	for _, step := range []struct{ version, reason, want string }{
		{"99", "", "99"}, {"100", "", "100"}, {"98", "", "100"}, {"97", "LOADED", "100"}, {"50", "RELISTED", "50"},
	} {
		if step.reason == "" {
			r.takeTrigger(&pb.Trigger{Observer: observer.wire(), References: []*pb.Query{query.wire}, ResourceVersion: step.version})
		} else {
			live := &pb.Condition{State: pb.State_STATE_LIVE, Reason: step.reason}
			r.takeCondition(&pb.ReferenceCondition{Observer: observer.wire(), Reference: query.wire, Condition: live, ResourceVersion: step.version})
		}
		if got := r.versionFor(observer, query.wire); got != step.want {
			t.Errorf("%+v: got %q", step, got)
		}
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
	if count > maxUnmerged || len(last) != 2 || last["a"] != "9999" || last["c"] != "9999" || len(queue.newest) != 0 {
		t.Errorf("read %d events, ending with %v", count, last)
	}
}

func TestWritesKeepTheHighestOfABoundedNumberOfKindsForAMinute(t *testing.T) {
	w, observer, start := writes{}, Observer{Name: "o"}, time.Now()
	for n := range 2 * maxWrittenKinds {
		w.record(observer, schema.GroupVersionKind{Kind: strconv.Itoa(n)}, "1", start)
	}
	for _, version := range []string{"99", "100", "98"} {
		w.record(observer, schema.GroupVersionKind{Version: "v" + version, Kind: "Pod"}, version, start.Add(time.Second))
	}
	all := w.wire(observer)
	w.dropOld(observer, start.Add(writeTimeout+time.Second))
	if left := w.wire(observer); len(all) != maxWrittenKinds || len(left) != 1 || left[0].ResourceVersion != "100" {
		t.Errorf("had %d, and kept %v", len(all), left)
	}
}

func TestAListGoesBackInTimeOnlyAfterARestore(t *testing.T) {
	mark, stale := &highWaterMark{version: "100"}, false
	list := func() (listing, error) {
		return mark.list(t.Context(), func(_ context.Context, request *pb.ListRequest) (listing, error) {
			if request.MinResourceVersion == "100" {
				return listing{}, newError(ReasonNotCaughtUp, "behind")
			}
			return listing{version: "50", stale: stale}, nil
		}, nil, "")
	}
	for i := range 4 {
		stale = i == 1
		if _, err := list(); (err == nil) != (i == 3) {
			t.Fatalf("list %d gave %v", i, err)
		}
		if !mark.behindSince.IsZero() {
			mark.behindSince = mark.behindSince.Add(-restoreTimeout)
		}
	}
	if mark.version != "50" {
		t.Errorf("the mark is %s", mark.version)
	}
}
