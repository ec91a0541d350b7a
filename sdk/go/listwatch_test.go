package watchgate_test

import (
	"context"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/features"
	featurestesting "k8s.io/client-go/features/testing"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"

	"watchgate"
	. "watchgate/internal/testenv"
)

func runInformer(t *testing.T, lw cache.ListerWatcher, example runtime.Object) <-chan string {
	return runInformerIn(t, lw, example, func(cache.Store) context.Context { return t.Context() })
}

func runInformerIn(t *testing.T, lw cache.ListerWatcher, example runtime.Object, contextFor func(cache.Store) context.Context) <-chan string {
	informer, changes := cache.NewSharedIndexInformer(lw, example, 0, nil), make(chan string, 100)
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { changes <- "add " + describe(object) },
		UpdateFunc: func(_, object any) { changes <- "update " + describe(object) },
		DeleteFunc: func(object any) { changes <- "delete " + describe(object) },
	})
	Check(t, err)
	var running wait.Group
	running.Start(func() { informer.RunWithContext(contextFor(informer.GetStore())) })
	t.Cleanup(running.Wait)
	Eventually(t, "the informer syncs", informer.HasSynced)
	return changes
}

func TestAnUnmodifiedInformerRunsOnTheGateway(t *testing.T) {
	for _, streaming := range []bool{true, false} {
		t.Run(fmt.Sprint("streaming=", streaming), func(t *testing.T) {
			featurestesting.SetFeatureDuringTest(t, features.WatchListClient, streaming)
			cluster, gateway := NewCluster(t), StartGateway(t)
			cluster.Create("a", "1")
			proxy := StartProxy(t, gateway.Address)
			lw := Connect(t, proxy.Address).ListerWatcher(configMaps(cluster))
			var listed atomic.Bool
			list := lw.ListWithContextFunc
			lw.ListWithContextFunc = func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				listed.Store(true)
				return list(ctx, options)
			}
			changes := runInformer(t, lw, &corev1.ConfigMap{})
			cluster.Update("a", "2")
			Expect(t, changes, "add a=1", "update a=2")

			// A reconnect replays the changes, where a relist would hide them.
			proxy.Disconnect()
			cluster.Create("b", "1")
			cluster.Delete("b")
			proxy.Route(gateway.Address)
			Expect(t, changes, "add b=1", "delete b=1")

			// A cold replica has no history. Only the informer has a deleted object, so it lists again.
			proxy.Disconnect()
			cluster.Delete("a")
			cold := StartGateway(t)
			proxy.Route(cold.Address)
			Expect(t, changes, "delete cache.DeletedFinalStateUnknown")
			cluster.Create("c", "1")
			Expect(t, changes, "add c=1")
			if listed.Load() == streaming {
				t.Errorf("listed is %t", listed.Load())
			}

			untyped := Connect(t, cold.Address).ListerWatcher(watchgate.Query{Resource: "cm", Namespace: cluster.Namespace})
			Expect(t, runInformer(t, untyped, &unstructured.Unstructured{}), "add unstructured c")
		})
	}
}

func TestListOptionsMeanWhatTheyDoInKubernetes(t *testing.T) {
	t.Parallel()
	cluster := NewCluster(t)
	old := cluster.Create("a", "1")
	cluster.Create("b", "2")
	cluster.Create("c", "3")
	q := configMaps(cluster)
	q.LabelSelector = "v!=1"
	lw := Connect(t, StartGateway(t).Address).ListerWatcher(q)

	list, err := lw.ListWithContext(t.Context(), metav1.ListOptions{LabelSelector: "v!=3"})
	Check(t, err)
	if got := describeAll(list.(*corev1.ConfigMapList).Items); got != "[b=2]" {
		t.Errorf("got %s", got)
	}
	_, err = lw.ListWithContext(t.Context(), metav1.ListOptions{ResourceVersion: "1", ResourceVersionMatch: metav1.ResourceVersionMatchExact})
	expectReason(t, err, watchgate.ReasonInvalidQuery)

	w, err := lw.WatchWithContext(t.Context(), metav1.ListOptions{})
	Check(t, err)
	expectWatch(t, w, "ADDED b=2", "ADDED c=3")
	w, err = lw.WatchWithContext(t.Context(), metav1.ListOptions{SendInitialEvents: ptr.To(false), TimeoutSeconds: ptr.To[int64](1)})
	Check(t, err)
	expectClosed(t, w)
	w, err = lw.WatchWithContext(t.Context(), metav1.ListOptions{ResourceVersion: old.ResourceVersion})
	Check(t, err)
	if err := apierrors.FromObject(Next(t, w.ResultChan()).Object); !apierrors.IsResourceExpired(err) {
		t.Errorf("got %v", err)
	}
}

func TestAReconnectNoticesARestoredCluster(t *testing.T) {
	t.Parallel()
	gateway := StartGateway(t)
	proxy := StartProxy(t, gateway.Address)
	lw := Connect(t, proxy.Address).ListerWatcher(watchgate.Query{Type: &corev1.Secret{}})
	// This is what a client holds when the cluster has gone back in time. No Secret changes.
	w, err := lw.WatchWithContext(t.Context(), metav1.ListOptions{ResourceVersion: "999999999"})
	Check(t, err)
	// Nothing shows when the watch is open, so disconnect with growing pauses until one hits it.
	for pause := 100 * time.Millisecond; pause < Timeout; pause *= 2 {
		select {
		case event := <-w.ResultChan():
			expectReason(t, apierrors.FromObject(event.Object), watchgate.ReasonExpired)
			return
		case <-time.After(pause):
			proxy.Disconnect()
			proxy.Route(gateway.Address)
		}
	}
	t.Fatal("the watch went on")
}

func TestAStaleReplicaIsNeitherListedNorTakenAsProof(t *testing.T) {
	t.Parallel()
	cluster := NewCluster(t)
	cluster.Create("a", "1")
	var cut atomic.Bool
	stale := StartGateway(t, "--kubeconfig", KubeconfigThrough(t, 0, func(*http.Request) bool { return !cut.Load() }))
	events := follow(t, Connect(t, stale.Address), configMaps(cluster))
	Expect(t, events, "ADDED a=1", "SYNCED")
	cut.Store(true)
	cluster.Update("a", "2")
	Expect(t, events, "STALE UPSTREAM_UNAVAILABLE")

	live := StartGateway(t)
	client := Connect(t, live.Address+","+stale.Address)
	lw := client.ListerWatcher(configMaps(cluster))
	_, err := lw.ListWithContext(t.Context(), metav1.ListOptions{})
	Check(t, err)
	live.Kill()
	briefly := func() context.Context {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		t.Cleanup(cancel)
		return ctx
	}
	if list, err := lw.ListWithContext(briefly(), metav1.ListOptions{}); err == nil {
		t.Errorf("listed %s", describeAll(list.(*corev1.ConfigMapList).Items))
	}
	q := configMaps(cluster)
	q.Name = "a"
	if object, err := client.WaitUntil(briefly(), q, func(runtime.Object) bool { return true }); err == nil {
		t.Errorf("waiting gave %s", describe(object))
	}
	cut.Store(false)
	Eventually(t, "the replica has caught up", func() bool {
		list, err := lw.ListWithContext(t.Context(), metav1.ListOptions{})
		return err == nil && describeAll(list.(*corev1.ConfigMapList).Items) == "[a=2]"
	})
}
