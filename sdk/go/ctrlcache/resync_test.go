package ctrlcache_test

import (
	"os"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"watchgate/ctrlcache"
	. "watchgate/internal/testenv"
)

func TestAColdReplicaDoesNotSendTheCacheAgain(t *testing.T) {
	t.Parallel()
	const bulk = 100 << 10
	cluster, ctx := NewCluster(t), t.Context()
	kept := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "kept"}, Data: map[string]string{"bulk": strings.Repeat("x", bulk)}}
	_, err := cluster.CoreV1().ConfigMaps(cluster.Namespace).Create(ctx, kept, metav1.CreateOptions{})
	Check(t, err)
	token, err := os.ReadFile(PKI(t, "token"))
	Check(t, err)
	config, err := clientcmd.BuildConfigFromFlags("", KubeconfigWith(t, string(token)))
	Check(t, err)
	proxy := StartProxy(t, StartGateway(t).Address)
	objects, err := ctrlcache.New(proxy.Address)(config, cache.Options{DefaultNamespaces: map[string]cache.Config{cluster.Namespace: {}}})
	Check(t, err)
	var running wait.Group
	running.Start(func() { _ = objects.Start(ctx) })
	t.Cleanup(running.Wait)
	get := func(name string) error {
		return objects.Get(ctx, client.ObjectKey{Namespace: cluster.Namespace, Name: name}, &corev1.ConfigMap{})
	}
	Eventually(t, "the cache has loaded", func() bool { return get("kept") == nil })
	cluster.Create("gone", "1")
	Eventually(t, "the cache is watching", func() bool { return get("gone") == nil })

	proxy.Disconnect()
	before := proxy.Received.Load()
	cluster.Delete("gone")
	proxy.Route(StartGateway(t).Address)
	Eventually(t, "the deletion arrives", func() bool { return apierrors.IsNotFound(get("gone")) })
	if received := proxy.Received.Load() - before; received > bulk/10 {
		t.Errorf("received %d bytes", received)
	}
	Check(t, get("kept"))
}
