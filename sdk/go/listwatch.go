package watchgate

import (
	"context"
	"reflect"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	pb "watchgate/watchgatev1"
)

// ListerWatcher lets client-go's informers and reflectors run on the gateway, with or without
// streaming lists. Selectors in the ListOptions add to the query's.
//
// It follows Kubernetes' rules and keeps no objects of its own: a watch continues from a
// resourceVersion, across reconnects too, and ends with 410 Gone when the informer has to list
// again. A list is one page from the gateway's cache, and no older than the version asked for.
// Without a version, it is no older than anything that this ListerWatcher has delivered.
//
// An object that does not decode is left out, and reported to [utilruntime.HandleErrorWithContext],
// which logs it. An informer keeps that object's last good state until it lists again.
func (c *Client) ListerWatcher(q Query) *cache.ListWatch {
	seen := &highWaterMark{}
	return &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			return c.listWithOptions(ctx, q, options, seen)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			return c.watchWithOptions(ctx, q, options, seen)
		},
	}
}

func (c *Client) resolveWithOptions(q Query, options metav1.ListOptions) (*resolved, error) {
	// Older versions of client-go lack this field.
	shardSelector := reflect.ValueOf(options).FieldByName("ShardSelector")
	sharded := shardSelector.IsValid() && !shardSelector.IsZero()
	if options.Continue != "" || sharded || options.ResourceVersionMatch == metav1.ResourceVersionMatchExact {
		return nil, newError(ReasonInvalidQuery, "the gateway takes no continue, shardSelector or resourceVersionMatch=Exact")
	}
	both := func(a, b string) string {
		if strings.TrimSpace(a) == "" || strings.TrimSpace(b) == "" {
			return a + b
		}
		return a + "," + b
	}
	q.LabelSelector = both(q.LabelSelector, options.LabelSelector)
	q.FieldSelector = both(q.FieldSelector, options.FieldSelector)
	return c.resolve(q)
}

func (c *Client) listWithOptions(ctx context.Context, q Query, options metav1.ListOptions, seen *highWaterMark) (runtime.Object, error) {
	query, err := c.resolveWithOptions(q, options)
	if err != nil {
		return nil, err
	}
	found, err := seen.list(ctx, c.list, query.wire, options.ResourceVersion)
	if err != nil {
		return nil, err
	}
	list := c.listFor(query.decoder)
	if err := found.decodeInto(list, query.decoder, func(err error) { reportBadObject(ctx, err) }); err != nil {
		return nil, err
	}
	return list, nil
}

func reportBadObject(ctx context.Context, err error) {
	utilruntime.HandleErrorWithContext(ctx, err, "Watchgate skipped an object that does not decode")
}

// listFor returns the type's own list if the scheme has one, and otherwise a generic one.
func (c *Client) listFor(d decoder) runtime.Object {
	for _, kind := range d.fitting {
		kind.Kind += "List"
		if list, err := c.scheme.New(kind); err == nil {
			if _, err := itemOf(list); err == nil {
				return list
			}
		}
	}
	return &internalversion.List{}
}

// watchWithOptions takes initial events from a list. A Watch without a resourceVersion may send a
// second snapshot at any time, and a reflector must not resume from the versions in one.
func (c *Client) watchWithOptions(ctx context.Context, q Query, options metav1.ListOptions, seen *highWaterMark) (watch.Interface, error) {
	query, err := c.resolveWithOptions(q, options)
	if err != nil {
		return nil, err
	}
	streamingList := options.SendInitialEvents != nil && *options.SendInitialEvents
	start := listing{version: options.ResourceVersion}
	if streamingList || start.version == "" || start.version == "0" {
		if start, err = seen.list(ctx, c.list, query.wire, start.version); err != nil {
			return nil, err
		}
	}
	if options.SendInitialEvents != nil && !streamingList {
		start.objects = nil
	}
	if err := sendable(&pb.WatchRequest{ResourceVersion: start.version}); err != nil {
		return nil, err
	}
	return c.startWatcher(ctx, func(_ context.Context, w *watcher) {
		r := retryWatcher{watcher: w, query: query, seen: seen, version: start.version, bookmarks: options.AllowWatchBookmarks}
		for _, raw := range start.objects {
			r.sendObject(watch.Added, raw)
		}
		start.objects = nil
		if streamingList && r.bookmarks {
			w.send(query.decoder.bookmark(start.version, true))
		}
		r.run(c.transport, options.TimeoutSeconds)
	}), nil
}
