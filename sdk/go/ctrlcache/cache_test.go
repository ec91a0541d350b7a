package ctrlcache_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"watchgate"
	"watchgate/ctrlcache"
	. "watchgate/internal/testenv"
	"watchgate/internal/widget"
)

func init() { ctrl.SetLogger(klog.Background()) }

// widgetReconciler is as kubebuilder scaffolds it, and knows nothing of the gateway. It gives each
// widget a ConfigMap with its size, and the number of Secrets that it owns.
type widgetReconciler struct{ client.Client }

func (r widgetReconciler) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	var w widget.Widget
	if err := r.Get(ctx, request.NamespacedName, &w); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	var secrets metav1.PartialObjectMetadataList
	secrets.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("SecretList"))
	if err := r.List(ctx, &secrets, client.InNamespace(w.Namespace), client.MatchingFields{"owner": w.Name}); err != nil {
		return ctrl.Result{}, err
	}
	child := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: w.Namespace, Name: w.Name}}
	_, err := ctrl.CreateOrUpdate(ctx, r.Client, child, func() error {
		child.Labels = map[string]string{"v": "child"}
		child.Data = map[string]string{"v": fmt.Sprintf("size %d, secrets %d", w.Spec.Size, len(secrets.Items))}
		return ctrl.SetControllerReference(&w, child, r.Scheme())
	})
	return ctrl.Result{}, err
}

func (r widgetReconciler) SetupWithManager(ctx context.Context, mgr ctrl.Manager) error {
	secret := &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Secret"}}
	if err := mgr.GetFieldIndexer().IndexField(ctx, secret, "owner", func(object client.Object) []string {
		return []string{ptr.Deref(metav1.GetControllerOf(object), metav1.OwnerReference{}).Name}
	}); err != nil {
		return err
	}
	return ctrl.NewControllerManagedBy(mgr).For(&widget.Widget{}).Owns(&corev1.ConfigMap{}).Owns(&corev1.Secret{}, builder.OnlyMetadata).Complete(r)
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(request *http.Request) (*http.Response, error) { return f(request) }

// startManager runs a manager with this token. It fails the test if that lists or watches at the apiserver.
func startManager(t *testing.T, token string, scheme *runtime.Scheme, options cache.Options, setup func(ctrl.Manager) error) ctrl.Manager {
	restConfig, err := clientcmd.BuildConfigFromFlags("", KubeconfigWith(t, token))
	Check(t, err)
	var requests atomic.Int64
	restConfig.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(request *http.Request) (*http.Response, error) {
			requests.Add(1)
			if query := request.URL.Query(); query.Has("watch") || query.Has("resourceVersion") {
				t.Errorf("the apiserver got %s", request.URL)
			}
			return next.RoundTrip(request)
		})
	})
	gateway := StartGateway(t, "--auth", "kubernetes", "--auth-recheck", "1s", "--tls-cert", PKI(t, "tls.crt"), "--tls-key", PKI(t, "tls.key"))
	mgr, err := ctrl.NewManager(restConfig, ctrl.Options{
		Scheme: scheme, Cache: options,
		Metrics: metrics.Options{BindAddress: "0"}, Controller: config.Controller{SkipNameValidation: ptr.To(true)},
		NewCache: ctrlcache.New(gateway.Address, watchgate.WithCAFile(PKI(t, "ca.crt"))),
	})
	Check(t, err)
	Check(t, setup(mgr))
	var running wait.Group
	running.Start(func() {
		if err := mgr.Start(t.Context()); err != nil || requests.Load() == 0 {
			t.Errorf("the manager ended with %v, after %d requests", err, requests.Load())
		}
	})
	t.Cleanup(running.Wait)
	mgr.GetCache().WaitForCacheSync(t.Context())
	return mgr
}

func TestAnOperatorMovesWithOneLine(t *testing.T) {
	t.Parallel()
	cluster, ctx := NewCluster(t), t.Context()
	widgets, token := cluster.DefineWidgets(), cluster.Account("operator")
	// It may read only this namespace, so an informer that lost its namespace would never sync.
	cluster.Grant("operator")
	widgets.Apply(cluster.Namespace, "bad", "big")
	widgets.Apply(cluster.Namespace, "web", int64(1))
	mgr := startManager(t, token, widgets.Scheme, cache.Options{DefaultNamespaces: map[string]cache.Config{cluster.Namespace: {}}},
		func(mgr ctrl.Manager) error { return widgetReconciler{mgr.GetClient()}.SetupWithManager(ctx, mgr) })
	healthz := ctrlcache.Healthz(mgr.GetCache())
	var child *corev1.ConfigMap
	expectChild := func(want string) {
		t.Helper()
		Eventually(t, "the child says "+want, func() bool {
			child, _ = cluster.CoreV1().ConfigMaps(cluster.Namespace).Get(ctx, "web", metav1.GetOptions{})
			return child.Data["v"] == want
		})
	}
	expectChild("size 1, secrets 0")
	cluster.Delete("web")
	expectChild("size 1, secrets 0")
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: "key", OwnerReferences: child.OwnerReferences}}
	_, err := cluster.CoreV1().Secrets(cluster.Namespace).Create(ctx, secret, metav1.CreateOptions{})
	Check(t, err)
	expectChild("size 1, secrets 1")
	Check(t, healthz(nil))

	cluster.Revoke("operator")
	Eventually(t, "the probe fails", func() bool { return apierrors.IsForbidden(healthz(nil)) })
	widgets.Apply(cluster.Namespace, "web", int64(2))
	Check(t, cluster.CoreV1().Secrets(cluster.Namespace).Delete(ctx, "key", metav1.DeleteOptions{}))
	cluster.Grant("operator")
	expectChild("size 2, secrets 0")
	Eventually(t, "the probe passes", func() bool { return healthz(nil) == nil })
}

func TestTheCachesNamespacesAndSelectorsApply(t *testing.T) {
	t.Parallel()
	shop, web, other := NewCluster(t), NewCluster(t), NewCluster(t)
	for _, cluster := range []*Cluster{shop, web, other} {
		cluster.Create("a", "1")
		cluster.Create("b", "2")
		cluster.Account("a")
		cluster.Account("b")
	}
	mgr := startManager(t, AdminToken(t), nil, cache.Options{
		DefaultNamespaces: map[string]cache.Config{shop.Namespace: {}, web.Namespace: {LabelSelector: labels.SelectorFromSet(labels.Set{"v": "2"})}},
		ByObject: map[client.Object]cache.ByObject{
			&corev1.ServiceAccount{}: {Namespaces: map[string]cache.Config{other.Namespace: {}}, Field: fields.OneTermEqualSelector("metadata.name", "a")},
			&corev1.Namespace{}:      {Label: labels.SelectorFromSet(labels.Set{corev1.LabelMetadataName: web.Namespace})},
		},
	}, func(ctrl.Manager) error { return nil })

	untyped, partial := &unstructured.UnstructuredList{}, &metav1.PartialObjectMetadataList{}
	untyped.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("ConfigMapList"))
	partial.SetGroupVersionKind(untyped.GroupVersionKind())
	configMaps := []string{shop.Namespace + "/a", shop.Namespace + "/b", web.Namespace + "/b"}
	ctx, cancel := context.WithTimeout(t.Context(), Timeout)
	defer cancel()
	for list, want := range map[client.ObjectList][]string{
		&corev1.ConfigMapList{}: configMaps, untyped: configMaps, partial: configMaps,
		&corev1.ServiceAccountList{}: {other.Namespace + "/a"}, &corev1.NamespaceList{}: {"/" + web.Namespace},
	} {
		Check(t, mgr.GetCache().List(ctx, list))
		var got []string
		Check(t, meta.EachListItem(list, func(item runtime.Object) error {
			got = append(got, client.ObjectKeyFromObject(item.(client.Object)).String())
			return nil
		}))
		if slices.Sort(got); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
			t.Errorf("%T has %v, want %v", list, got, want)
		}
	}
}
