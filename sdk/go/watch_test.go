package watchgate_test

import (
	"path/filepath"
	"testing"
	"time"

	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"watchgate"
	. "watchgate/internal/testenv"
)

func expectWatch(t *testing.T, w watch.Interface, expected ...string) {
	t.Helper()
	for _, want := range expected {
		if event := Next(t, w.ResultChan()); string(event.Type)+" "+describe(event.Object) != want {
			t.Fatalf("got %+v, want %s", event, want)
		}
	}
}

func expectClosed(t *testing.T, w watch.Interface) {
	t.Helper()
	select {
	case event, open := <-w.ResultChan():
		if open {
			t.Fatalf("got %+v", event)
		}
	case <-time.After(Timeout):
		t.Fatal("the channel stayed open")
	}
}

func TestWatchIsTypedOrUnstructuredOverAUnixSocket(t *testing.T) {
	t.Parallel()
	cluster, socket := NewCluster(t), "unix:"+filepath.Join(t.TempDir(), "s")
	cluster.Create("a", "1")
	StartGateway(t, "--listen", socket)
	client := Connect(t, socket)
	typed, err := client.Watch(t.Context(), configMaps(cluster))
	Check(t, err)
	untyped, err := client.Watch(t.Context(), watchgate.Query{Resource: "cm", Namespace: cluster.Namespace, Bookmarks: true})
	Check(t, err)

	expectWatch(t, untyped, "ADDED unstructured a")
	if end := Next(t, untyped.ResultChan()); end.Type != watch.Bookmark || end.Object.(metav1.Object).GetAnnotations()[metav1.InitialEventsAnnotationKey] != "true" {
		t.Errorf("got %+v", end)
	}
	expectWatch(t, typed, "ADDED a=1")
	cluster.Update("a", "2")
	cluster.Delete("a")
	expectWatch(t, typed, "MODIFIED a=2", "DELETED a=2")
	client.Close()
	expectClosed(t, typed)
}

func TestStopNeedsNoDrainingAndLeaksNothing(t *testing.T) {
	cluster := NewCluster(t)
	cluster.Create("a", "1")
	cluster.Create("b", "1")
	client := Connect(t, StartGateway(t).Address)
	_, err := client.List(t.Context(), configMaps(cluster), &corev1.ConfigMapList{})
	Check(t, err)
	connected := goleak.IgnoreCurrent()

	// While connecting, with an event unread, and idle.
	for _, read := range [][]string{nil, {"ADDED a=1"}, {"ADDED a=1", "ADDED b=1"}} {
		w, err := client.Watch(t.Context(), configMaps(cluster))
		Check(t, err)
		expectWatch(t, w, read...)
		w.Stop()
		w.Stop()
		expectClosed(t, w)
	}
	for range client.Events(t.Context(), configMaps(cluster)) {
		break
	}
	Eventually(t, "the watches' goroutines end", func() bool { return goleak.Find(connected) == nil })
}

func TestAnErrorEventCarriesAStatusAndEndsTheWatch(t *testing.T) {
	t.Parallel()
	cluster, client := NewCluster(t), Connect(t, StartGateway(t).Address)
	cluster.Create("a", "1")
	for reason, q := range map[watchgate.Reason]watchgate.Query{
		watchgate.ReasonUnknownKind:  {Resource: "nonesuch"},
		watchgate.ReasonInvalidQuery: {Resource: "cm", LabelSelector: "a in"},
		watchgate.ReasonUndecodable:  {Resource: "cm", Namespace: cluster.Namespace, Type: &corev1.Pod{}},
	} {
		w, err := client.Watch(t.Context(), q)
		Check(t, err)
		event := Next(t, w.ResultChan())
		if _, isStatus := event.Object.(*metav1.Status); event.Type != watch.Error || !isStatus || apierrors.IsNotFound(apierrors.FromObject(event.Object)) {
			t.Fatalf("got %+v", event)
		}
		expectReason(t, apierrors.FromObject(event.Object), reason)
		expectClosed(t, w)
	}
	for _, q := range []watchgate.Query{{}, {Type: &corev1.PodList{}}, {Type: (*corev1.Pod)(nil)}, {Resource: "cm", Name: "\xff"}} {
		_, err := client.Watch(t.Context(), q)
		expectReason(t, err, watchgate.ReasonInvalidQuery)
	}
}

func TestAReconnectReplaysWhatWasMissed(t *testing.T) {
	t.Parallel()
	cluster, gateway := NewCluster(t), StartGateway(t)
	proxy := StartProxy(t, gateway.Address)
	events := follow(t, Connect(t, proxy.Address), configMaps(cluster))
	Expect(t, events, "SYNCED")

	proxy.Disconnect()
	Expect(t, events, "STALE DISCONNECTED")
	cluster.Create("a", "1")
	cluster.Delete("a")
	caughtUp(t, gateway, cluster.Create("b", "1"))
	proxy.Route(gateway.Address)
	Expect(t, events, "ADDED a=1", "DELETED a=1 DELETED", "ADDED b=1", "LIVE LOADED")
}

func TestFailoverToAColdReplicaYieldsExactDifferences(t *testing.T) {
	t.Parallel()
	cluster, first, second := NewCluster(t), StartGateway(t), StartGateway(t)
	for _, name := range []string{"a", "b", "c", "d"} {
		cluster.Create(name, "1")
	}
	proxy := StartProxy(t, "")
	events := follow(t, Connect(t, first.Address+","+proxy.Address), configMaps(cluster))
	Expect(t, events, "ADDED a=1", "ADDED b=1", "ADDED c=1", "ADDED d=1", "SYNCED")

	first.Kill()
	Expect(t, events, "STALE DISCONNECTED")
	cluster.Update("b", "2")
	cluster.Delete("c")
	cluster.Delete("d")
	cluster.Create("d", "2")
	proxy.Route(second.Address)
	Expect(t, events, "MODIFIED b=2", "DELETED d=1 INFERRED", "ADDED d=2", "DELETED c=1 MISSING", "LIVE RESYNCED")
}

func TestASilentConnectionIsReplaced(t *testing.T) {
	t.Parallel()
	cluster, gateway := NewCluster(t), StartGateway(t)
	caughtUp(t, gateway, cluster.Create("a", "1"))
	proxy := StartProxy(t, gateway.Address)
	client := Connect(t, proxy.Address)
	client.SetHeartbeatTimeout(2 * time.Second)
	w, err := client.Watch(t.Context(), configMaps(cluster))
	Check(t, err)
	expectWatch(t, w, "ADDED a=1")

	proxy.Silence()
	cluster.Update("a", "2")
	expectWatch(t, w, "MODIFIED a=2")
}

func TestNarrowing(t *testing.T) {
	t.Parallel()
	cluster, client := NewCluster(t), Connect(t, StartGateway(t).Address)
	cluster.Create("a", "1")
	cluster.Create("b", "2")
	list := func(q watchgate.Query) []corev1.ConfigMap {
		var list corev1.ConfigMapList
		q.Namespace = cluster.Namespace
		_, err := client.List(t.Context(), q, &list)
		Check(t, err)
		return list.Items
	}
	for want, q := range map[string]watchgate.Query{
		"[a=1]":   {LabelSelector: "v=1", FieldSelector: "metadata.name!=c"},
		"[b=2]":   {Filter: "object.data.v == '2'"},
		"[a= b=]": {View: watchgate.ViewMetadata},
		"[a=]":    {Name: "a", Fields: []string{"metadata.labels"}},
	} {
		if got := describeAll(list(q)); got != want {
			t.Errorf("%+v gave %s, want %s", q, got, want)
		}
	}
	shard := func(index uint32) int {
		return len(list(watchgate.Query{Shard: watchgate.Shard{Index: index, Count: 2}}))
	}
	if total := shard(0) + shard(1); total != 2 {
		t.Errorf("the shards hold %d objects", total)
	}
}
