package watchgate_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"watchgate"
	. "watchgate/internal/testenv"
)

func trackerLines(t *testing.T, tracker *watchgate.Tracker) <-chan string {
	return lines(t, tracker.Events(t.Context()), func(e watchgate.TrackEvent) string {
		switch e.Type {
		case watchgate.Triggered:
			return strings.TrimSpace(fmt.Sprint(e.Observer.Name, ": ", e.Cause, " ", e.Object.Name))
		case watchgate.ConditionChanged:
			return fmt.Sprint(e.Observer.Name, ": ", e.Condition.State)
		}
		return strings.TrimSpace(fmt.Sprint(e.Observer.Name, ": ", e.Type, " ", e.References[0].Name, " ", watchgate.ReasonOf(e.Err)))
	})
}

func named(name string) watchgate.Query {
	return watchgate.Query{Type: &corev1.ConfigMap{}, Name: name}
}

func TestATrackerFiresAndRegistersAgain(t *testing.T) {
	t.Parallel()
	cluster := NewCluster(t)
	proxy := StartProxy(t, StartGateway(t).Address)
	tracker := Connect(t, proxy.Address).Tracker(t.Context(), 0)
	events, observer := trackerLines(t, tracker), watchgate.Observer{Namespace: cluster.Namespace, Name: "o"}

	for _, bad := range []watchgate.Observer{{}, {Name: "\xff"}, {Name: strings.Repeat("n", 1025)}} {
		expectReason(t, tracker.Track(t.Context(), bad, named("a")), watchgate.ReasonInvalidQuery)
	}
	expectReason(t, tracker.Track(t.Context(), observer, named("not/a/name"), named("a")), watchgate.ReasonInvalidQuery)
	Expect(t, events, "o: CATCH_UP a")
	cluster.Create("a", "1")
	Expect(t, events, "o: ADDED a")
	Check(t, tracker.Track(t.Context(), observer, named("b")))
	Expect(t, events, "o: CATCH_UP b")
	Check(t, tracker.Untrack(t.Context(), observer, named("b")))

	proxy.Disconnect()
	Expect(t, events, ": STALE")
	proxy.Route(StartGateway(t).Address)
	Expect(t, events, ": LIVE", "o: CATCH_UP a")
	cluster.Create("b", "1")
	cluster.Update("a", "2")
	Expect(t, events, "o: MODIFIED a")

	Check(t, tracker.Forget(t.Context(), observer))
	observer.Name = "p"
	Check(t, tracker.Track(t.Context(), observer, named("b")))
	Expect(t, events, "p: CATCH_UP b")
	cluster.Delete("a")
	cluster.Delete("b")
	Expect(t, events, "p: DELETED b")
}

func TestAReplacementTooLargeForOneRequestRenewsWithoutFiring(t *testing.T) {
	t.Parallel()
	cluster := NewCluster(t)
	tracker := Connect(t, StartGateway(t).Address).Tracker(t.Context(), 0)
	events, observer := trackerLines(t, tracker), watchgate.Observer{Namespace: cluster.Namespace, Name: "o"}
	many := []watchgate.Query{named("dropped")}
	for n := range 80 {
		many = append(many, named(fmt.Sprint(n, strings.Repeat("n", 60_000))))
	}
	Check(t, tracker.Replace(t.Context(), observer, many...))
	for range many {
		Next(t, events)
	}
	Check(t, tracker.Replace(t.Context(), observer, append(many[1:], named("new"))...))
	Expect(t, events, "o: CATCH_UP new")
	cluster.Create("dropped", "1")
	cluster.Create("new", "1")
	Expect(t, events, "o: ADDED new")
}

func TestALeaseExpires(t *testing.T) {
	t.Parallel()
	tracker := Connect(t, StartGateway(t).Address).Tracker(t.Context(), 300*time.Millisecond)
	events := trackerLines(t, tracker)
	Check(t, tracker.Track(t.Context(), watchgate.Observer{Namespace: "default", Name: "o"}, named("a")))
	// On a slow machine the lease can end before the kind is loaded.
	for line := Next(t, events); line != "o: EXPIRED a"; line = Next(t, events) {
		if line != "o: CATCH_UP a" {
			t.Fatalf("got %q", line)
		}
	}
}

// expectChange also takes a catch-up, as a change may come before the gateway has compared the etag.
func expectChange(t *testing.T, events <-chan string, want string) {
	t.Helper()
	if got := Next(t, events); got != want && !strings.HasPrefix(got, "o: CATCH_UP") {
		t.Fatalf("got %q, want %q", got, want)
	}
}

func TestABoundTrackerStaysInItsObserversNamespace(t *testing.T) {
	t.Parallel()
	cluster, other := NewCluster(t), NewCluster(t)
	other.Create("a", "1")
	tracker := Connect(t, StartGateway(t).Address).Tracker(t.Context(), 0)
	events, bound := trackerLines(t, tracker), tracker.Bind(watchgate.Observer{Namespace: cluster.Namespace, Name: "o"})
	var list corev1.ConfigMapList
	for _, q := range []watchgate.Query{{Namespace: other.Namespace}, {NamespaceSelector: corev1.LabelMetadataName}} {
		if _, err := bound.Begin().List(t.Context(), q, &list); err != nil || len(list.Items) > 0 {
			t.Errorf("got %v, %v", list.Items, err)
		}
	}
	Check(t, bound.Replace(t.Context(), watchgate.Query{Resource: "cm", Namespace: "*", Name: "a"}))
	Expect(t, events, "o: CATCH_UP a")
	other.Update("a", "2")
	cluster.Create("a", "1")
	Expect(t, events, "o: ADDED a")
	_, err := tracker.Bind(watchgate.Observer{Name: "o"}).Begin().List(t.Context(), watchgate.Query{}, &list)
	expectReason(t, err, watchgate.ReasonInvalidQuery)
	expectReason(t, bound.Begin().Wrote(&corev1.ConfigMap{}), watchgate.ReasonInvalidQuery)
}

func TestReadsBecomeDependencies(t *testing.T) {
	t.Parallel()
	cluster := NewCluster(t)
	tracker := Connect(t, StartGateway(t).Address).Tracker(t.Context(), 0)
	events, observer := trackerLines(t, tracker), watchgate.Observer{Namespace: cluster.Namespace, Name: "o"}

	reads := tracker.Begin(observer)
	var list corev1.ConfigMapList
	_, err := reads.List(t.Context(), watchgate.Query{}, &list)
	Check(t, err)
	Check(t, reads.Finish(t.Context()))
	cluster.Create("a", "1")
	expectChange(t, events, "o: ADDED a")

	reads = tracker.Begin(observer)
	var object corev1.ConfigMap
	if _, err := reads.Get(t.Context(), watchgate.Query{Name: "b"}, &object); !apierrors.IsNotFound(err) {
		t.Fatalf("got %v", err)
	}
	Check(t, reads.Finish(t.Context()))
	cluster.Update("a", "2")
	cluster.Create("b", "1")
	expectChange(t, events, "o: ADDED b")
	if _, err := tracker.Begin(observer).Get(t.Context(), watchgate.Query{Name: "b"}, &object); err != nil || describe(&object) != "b=1" {
		t.Fatalf("got %v, %v", object, err)
	}
}

func TestReadsGiveUpAVersionThatTheClusterCannotReach(t *testing.T) {
	t.Parallel()
	cluster := NewCluster(t)
	tracker := Connect(t, StartGateway(t).Address).Tracker(t.Context(), 0)
	observer, written := watchgate.Observer{Namespace: cluster.Namespace, Name: "o"}, cluster.Create("a", "1")
	Check(t, tracker.Track(t.Context(), observer, named("a")))
	tracker.RecordVersion(observer, named("a"), "999999999999")
	tracker.RecordVersion(observer, named("a"), written.ResourceVersion)

	_, err := tracker.Begin(observer).Get(t.Context(), named("a"), &corev1.ConfigMap{})
	expectReason(t, err, watchgate.ReasonNotCaughtUp)
	_, err = tracker.Begin(observer).Get(t.Context(), named("a"), &corev1.ConfigMap{})
	Check(t, err)
}
