// Package ctrlcache moves an operator that is built on controller-runtime to a gateway:
//
//	ctrl.NewManager(config, ctrl.Options{NewCache: ctrlcache.New("watchgate.watchgate.svc:7443", watchgate.WithCAFile(ca))})
//
// The cache is controller-runtime's own, with all of its options. Only the lists and watches of its
// informers go to the gateway.
package ctrlcache

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"
	"sigs.k8s.io/controller-runtime/pkg/healthz"

	"watchgate"
)

// New returns a value for the NewCache field of a manager's options. The addresses and options are
// those of [watchgate.New]. The scheme is the cache's, and the credentials are those of the manager's
// rest.Config, as by [watchgate.WithRESTConfig].
func New(addresses string, options ...watchgate.Option) cache.NewCacheFunc {
	return func(config *rest.Config, opts cache.Options) (cache.Cache, error) {
		err := setDefaults(config, &opts)
		if err != nil {
			return nil, err
		}
		defaults := []watchgate.Option{watchgate.WithRESTConfig(config), watchgate.WithScheme(opts.Scheme)}
		c := &gatewayCache{}
		if c.client, err = watchgate.New(addresses, append(defaults, options...)...); err != nil {
			return nil, fmt.Errorf("cannot use the Watchgate gateway: %w", err)
		}
		newInformer := opts.NewInformer
		opts.HTTPClient = &http.Client{Transport: recorder{}}
		opts.NewInformer = func(direct toolscache.ListerWatcher, object runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
			i := &informer{}
			i.SharedIndexInformer = newInformer(i.listerWatcher(c.client, opts.Scheme, direct, object), object, resync, indexers)
			c.mu.Lock()
			defer c.mu.Unlock()
			c.informers = append(slices.DeleteFunc(c.informers, (*informer).IsStopped), i)
			return i.SharedIndexInformer
		}
		if c.Cache, err = cache.New(config, opts); err != nil {
			c.client.Close()
			return nil, err
		}
		return c, nil
	}
}

// setDefaults does what cache.New would, while the HTTP client still reaches the apiserver.
func setDefaults(config *rest.Config, opts *cache.Options) (err error) {
	if opts.Scheme == nil {
		opts.Scheme = scheme.Scheme
	}
	if opts.NewInformer == nil {
		opts.NewInformer = toolscache.NewSharedIndexInformer
	}
	if opts.Mapper != nil {
		return nil
	}
	if opts.HTTPClient == nil {
		if opts.HTTPClient, err = rest.HTTPClientFor(config); err != nil {
			return err
		}
	}
	opts.Mapper, err = apiutil.NewDynamicRESTMapper(config, opts.HTTPClient)
	return err
}

// Healthz returns a check for a manager's AddReadyzCheck, given its GetCache(). The check fails,
// with the cause, while an informer is not synced, is refused, is disconnected or is stale.
func Healthz(from cache.Cache) healthz.Checker {
	return func(*http.Request) error {
		c, ok := from.(*gatewayCache)
		if !ok {
			return fmt.Errorf("the cache is a %T, not one from ctrlcache.New", from)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, i := range c.informers {
			if err := i.health(); err != nil {
				return err
			}
		}
		return nil
	}
}

type gatewayCache struct {
	cache.Cache
	client *watchgate.Client

	mu        sync.Mutex
	informers []*informer
}

func (c *gatewayCache) Start(ctx context.Context) error {
	err := c.Cache.Start(ctx)
	// A second Start fails at once, and must leave the first running.
	if ctx.Err() != nil {
		c.client.Close()
	}
	return err
}
