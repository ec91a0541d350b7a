package watchgate_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/features"
	featurestesting "k8s.io/client-go/features/testing"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"

	"watchgate"
	. "watchgate/internal/testenv"
)

func TestAnInformerGetsOnlyTheDifferencesFromAColdReplica(t *testing.T) {
	const bulk = 100 << 10
	for _, streaming := range []bool{true, false} {
		t.Run(fmt.Sprint("streaming=", streaming), func(t *testing.T) {
			featurestesting.SetFeatureDuringTest(t, features.WatchListClient, streaming)
			cluster := NewCluster(t)
			kept := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "a"}, Data: map[string]string{"bulk": strings.Repeat("x", bulk)}}
			_, err := cluster.CoreV1().ConfigMaps(cluster.Namespace).Create(t.Context(), kept, metav1.CreateOptions{})
			Check(t, err)
			proxy := StartProxy(t, StartGateway(t).Address)
			lw := Connect(t, proxy.Address).ListerWatcher(configMaps(cluster))
			// Each watch soon ends, and the next takes over what it knew.
			start, watches := lw.WatchFuncWithContext, make(chan struct{}, 100)
			lw.WatchFuncWithContext = func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				if watches <- struct{}{}; len(watches) == 1 {
					options.TimeoutSeconds = ptr.To[int64](1)
				}
				return start(ctx, options)
			}
			changes := runInformerIn(t, lw, &corev1.ConfigMap{}, func(store cache.Store) context.Context {
				return watchgate.WithStore(t.Context(), store)
			})
			Expect(t, changes, "add a=")
			for _, name := range []string{"edited", "gone", "reborn"} {
				cluster.Create(name, "1")
				Expect(t, changes, "add "+name+"=1")
			}
			Eventually(t, "the second watch starts", func() bool { return len(watches) > 1 })
			cluster.Update("edited", "2")
			Expect(t, changes, "update edited=2")

			proxy.Disconnect()
			before := proxy.Received.Load()
			cluster.Delete("gone")
			cluster.Delete("reborn")
			cluster.Create("reborn", "2")
			cluster.Update("edited", "3")
			proxy.Route(StartGateway(t).Address)
			Expect(t, changes, "delete gone=1", "delete reborn=1", "add reborn=2", "update edited=3")
			cluster.Update("edited", "4")
			Expect(t, changes, "update edited=4")

			// This replica's history begins later than the informer's version, but with the same objects.
			proxy.Disconnect()
			NewCluster(t).Create("elsewhere", "1")
			cold := StartGateway(t)
			Expect(t, follow(t, Connect(t, cold.Address), configMaps(cluster)), "ADDED a=")
			proxy.Route(cold.Address)
			cluster.Create("last", "1")
			Expect(t, changes, "add last=1")
			if received := proxy.Received.Load() - before; received > bulk/10 || len(watches) != 2 {
				t.Errorf("received %d bytes, in %d watches", received, len(watches))
			}
		})
	}
}
