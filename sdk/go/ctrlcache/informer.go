package ctrlcache

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"watchgate"
	"watchgate/internal/health"
)

// informer is one of the cache's informers, and the state of its watch.
type informer struct {
	toolscache.SharedIndexInformer
	query   watchgate.Query
	problem atomic.Pointer[error]
}

// listerWatcher returns what takes the place of direct, which would list and watch at the apiserver.
func (i *informer) listerWatcher(client *watchgate.Client, scheme *runtime.Scheme, direct toolscache.ListerWatcher, object runtime.Object) *toolscache.ListWatch {
	var unusable error
	i.query, unusable = queryOf(scheme, direct, object)
	gateway := client.ListerWatcher(i.query)
	return &toolscache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			return reporting(ctx, i, unusable, gateway.ListWithContext, options)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			return reporting(watchgate.WithStore(ctx, i.GetStore()), i, unusable, gateway.WatchWithContext, options)
		},
	}
}

func reporting[T any](ctx context.Context, i *informer, unusable error, call func(context.Context, metav1.ListOptions) (T, error), options metav1.ListOptions) (result T, err error) {
	report := func(problem error) { i.problem.Store(&problem) }
	if err = unusable; err == nil {
		result, err = call(health.WithReporter(ctx, report), options)
	}
	if err != nil {
		report(err)
	}
	return result, err
}

func (i *informer) health() error {
	if i.IsStopped() {
		return nil
	}
	if problem := i.problem.Load(); problem != nil && *problem != nil {
		return fmt.Errorf("the informer of %s: %w", i.query.Kind, *problem)
	}
	if !i.HasSynced() {
		return fmt.Errorf("the informer of %s: not synced yet", i.query.Kind)
	}
	return nil
}

// queryOf learns an informer's namespace and selectors from the request that it would send.
// controller-runtime derives them from many options, and tells NewInformer nothing of the result.
func queryOf(scheme *runtime.Scheme, direct toolscache.ListerWatcher, object runtime.Object) (watchgate.Query, error) {
	kind, err := apiutil.GVKForObject(object, scheme)
	if err != nil {
		return watchgate.Query{}, err
	}
	q := watchgate.Query{Type: object.DeepCopyObject(), APIVersion: kind.GroupVersion().String(), Kind: kind.Kind}
	if _, metadataOnly := object.(*metav1.PartialObjectMetadata); metadataOnly {
		q.View = watchgate.ViewPartialObjectMetadata
	}
	_, err = toolscache.ToListerWatcherWithContext(direct).ListWithContext(context.Background(), metav1.ListOptions{})
	var request recorded
	if !errors.As(err, &request) {
		return q, fmt.Errorf("cannot tell what the informer of %s selects: %w", kind.Kind, err)
	}
	// The path ends in VERSION/namespaces/NAMESPACE/RESOURCE, or in VERSION/RESOURCE.
	if path := strings.Split(request.Path, "/"); len(path) >= 4 && path[len(path)-4] == kind.Version && path[len(path)-3] == "namespaces" {
		q.Namespace = path[len(path)-2]
	}
	q.LabelSelector, q.FieldSelector = request.Query().Get("labelSelector"), request.Query().Get("fieldSelector")
	return q, nil
}

// recorder is an HTTP transport that sends nothing, and fails with the request's URL.
type recorder struct{}

func (recorder) RoundTrip(request *http.Request) (*http.Response, error) {
	return nil, recorded{request.URL}
}

type recorded struct{ *url.URL }

func (recorded) Error() string { return "this cache sends no requests to the apiserver" }
