// Package unmodified_test runs client-go and controller-runtime through --kube-listen, with no
// code of the SDK.
package unmodified_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/features"
	featuretesting "k8s.io/client-go/features/testing"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	ctrlcache "sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	. "watchgate/internal/testenv"
	"watchgate/internal/widget"
)

type front struct {
	*Gateway
	config *rest.Config
	// hits has the URL of each request that the cache answered.
	hits sync.Map
}

func serve(t *testing.T, address string) *Gateway {
	return StartGateway(t, "--kube-listen", address, "--tls-cert", PKI(t, "tls.crt"), "--tls-key", PKI(t, "tls.key"))
}

func startFront(t *testing.T) *front {
	f := &front{Gateway: serve(t, "127.0.0.1:0"), config: AdminConfig(t)}
	f.config.Host = "https://" + f.KubeAddress
	f.config.Wrap(func(next http.RoundTripper) http.RoundTripper { return recorder{next, f} })
	return f
}

func (f *front) hasHit(text string) (found bool) {
	for url := range f.hits.Range {
		found = found || strings.Contains(url.(string), text)
	}
	return found
}

type recorder struct {
	next  http.RoundTripper
	front *front
}

func (r recorder) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := r.next.RoundTrip(request)
	if err == nil && response.Header.Get("Watchgate-Cache") == "hit" {
		r.front.hits.Store(request.URL.String(), nil)
	}
	return response, err
}

func TestAnInformerFollowsChangesAndARestart(t *testing.T) {
	for _, watchList := range []bool{false, true} {
		t.Run(fmt.Sprint("watch-lists ", watchList), func(t *testing.T) {
			featuretesting.SetFeatureDuringTest(t, features.WatchListClient, watchList)
			cluster, front := NewCluster(t), startFront(t)
			cluster.Create("a", "1")
			clients, err := kubernetes.NewForConfig(front.config)
			Check(t, err)
			maps := clients.CoreV1().ConfigMaps(cluster.Namespace)
			informer := cache.NewSharedInformer(&cache.ListWatch{
				ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
					return maps.List(ctx, options)
				},
				WatchFuncWithContext: maps.Watch,
			}, &corev1.ConfigMap{}, 0)
			go informer.RunWithContext(t.Context())
			expectOnly := func(name, value string) {
				Eventually(t, "the informer has only "+name, func() bool {
					all := informer.GetStore().List()
					return len(all) == 1 && all[0].(*corev1.ConfigMap).Name == name && all[0].(*corev1.ConfigMap).Data["v"] == value
				})
			}
			expectOnly("a", "1")
			cluster.Update("a", "2")
			expectOnly("a", "2")
			if !front.hasHit("watch=true") || front.hasHit("sendInitialEvents=true") != watchList || front.hasHit("limit=500") == watchList {
				t.Error("the cache did not answer the informer's requests")
			}

			front.Kill()
			cluster.Delete("a")
			cluster.Create("b", "1")
			serve(t, front.KubeAddress)
			expectOnly("b", "1")
		})
	}
}

func TestAnOperatorKeepsItsChildren(t *testing.T) {
	cluster, front := NewCluster(t), startFront(t)
	widgets := cluster.DefineWidgets()
	operator, err := manager.New(front.config, manager.Options{
		Scheme:     widgets.Scheme,
		Cache:      ctrlcache.Options{DefaultNamespaces: map[string]ctrlcache.Config{cluster.Namespace: {}}},
		Metrics:    metrics.Options{BindAddress: "0"},
		Controller: config.Controller{SkipNameValidation: ptr.To(true)},
	})
	Check(t, err)
	c := operator.GetClient()
	makeChild := func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
		owner, child := &widget.Widget{}, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: request.Namespace, Name: request.Name}}
		if err := c.Get(ctx, request.NamespacedName, owner); err != nil {
			return reconcile.Result{}, err
		}
		if err := controllerutil.SetControllerReference(owner, child, widgets.Scheme); err != nil {
			return reconcile.Result{}, err
		}
		return reconcile.Result{}, client.IgnoreAlreadyExists(c.Create(ctx, child))
	}
	Check(t, builder.ControllerManagedBy(operator).For(&widget.Widget{}).Owns(&corev1.ConfigMap{}, builder.OnlyMetadata).Complete(reconcile.Func(makeChild)))
	var running wait.Group
	running.Start(func() {
		if err := operator.Start(t.Context()); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(running.Wait)

	hasChild := func() bool {
		_, err := cluster.CoreV1().ConfigMaps(cluster.Namespace).Get(t.Context(), "a", metav1.GetOptions{})
		return err == nil
	}
	widgets.Apply(cluster.Namespace, "a", 1)
	Eventually(t, "the child is made", hasChild)
	cluster.Delete("a")
	Eventually(t, "the child is made again", hasChild)
	if !front.hasHit("/configmaps?") {
		t.Error("the cache did not answer the operator's requests")
	}
}
