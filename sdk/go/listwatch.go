package watchgate

import (
	"context"
	"reflect"
	"strings"
	"sync"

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
// It remembers a fingerprint per object. A reflector's watch that reconnects to a replica without its
// history then gets only the net differences. If those include a deletion, see [WithStore].
//
// An object that does not decode is left out, and reported to [utilruntime.HandleErrorWithContext],
// which logs it. An informer keeps that object's last good state until it lists again.
func (c *Client) ListerWatcher(q Query) *cache.ListWatch {
	lw := &listerWatcher{client: c, query: q}
	return &cache.ListWatch{ListWithContextFunc: lw.list, WatchFuncWithContext: lw.watch}
}

type listerWatcher struct {
	client *Client
	query  Query
	seen   highWaterMark

	mu sync.Mutex
	// inventory is what the last list or watch left its caller with, at end.
	inventory inventory
	end       position
}

// position is a resourceVersion of the query with this key.
type position struct {
	query, version string
}

// handOver leaves an inventory for the watch that continues from a position.
func (lw *listerWatcher) handOver(i inventory, end position) {
	lw.mu.Lock()
	defer lw.mu.Unlock()
	lw.inventory, lw.end = i, end
}

// takeOver returns the inventory at a position, or nil if that is not where the last call ended.
func (lw *listerWatcher) takeOver(start position) (i inventory) {
	lw.mu.Lock()
	defer lw.mu.Unlock()
	if start == lw.end {
		i, lw.inventory = lw.inventory, nil
	}
	return i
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
	return c.resolveStream(q)
}

func (lw *listerWatcher) list(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	c := lw.client
	query, err := c.resolveWithOptions(lw.query, options)
	if err != nil {
		return nil, err
	}
	found, err := lw.seen.list(ctx, c.list, query.wire, options.ResourceVersion)
	if err != nil {
		return nil, err
	}
	list := c.listFor(query.decoder)
	if err := found.decodeInto(list, query.decoder, func(err error) { reportBadObject(ctx, err) }); err != nil {
		return nil, err
	}
	lw.handOver(newInventory(found.objects), position{query.key, found.version})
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

// watch takes initial events from a list. A Watch without a resourceVersion may send a
// second snapshot at any time, and a reflector must not resume from the versions in one.
func (lw *listerWatcher) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	c := lw.client
	query, err := c.resolveWithOptions(lw.query, options)
	if err != nil {
		return nil, err
	}
	streamingList := options.SendInitialEvents != nil && *options.SendInitialEvents
	start := listing{version: options.ResourceVersion}
	lists := streamingList || start.version == "" || start.version == "0"
	if lists {
		if start, err = lw.seen.list(ctx, c.list, query.wire, start.version); err != nil {
			return nil, err
		}
	}
	if options.SendInitialEvents != nil && !streamingList {
		start.objects, lists = nil, false
	}
	if err := sendable(&pb.WatchRequest{ResourceVersion: start.version}); err != nil {
		return nil, err
	}
	return c.startWatcher(ctx, func(_ context.Context, w *watcher) {
		r := retryWatcher{watcher: w, query: query, seen: &lw.seen, version: start.version, bookmarks: options.AllowWatchBookmarks}
		// Only a bookmark can tell the caller which version a snapshot's differences add up to.
		if r.bookmarks && lists {
			r.inventory = make(inventory, len(start.objects))
		} else if r.bookmarks {
			r.inventory = lw.takeOver(position{query.key, start.version})
		}
		for _, raw := range start.objects {
			r.sendObject(watch.Added, raw)
		}
		start.objects = nil
		if streamingList && r.bookmarks {
			w.send(query.decoder.bookmark(start.version, true))
		}
		r.run(c.transport, options.TimeoutSeconds)
		// A watch that was stopped or has failed may have dropped events.
		if w.ctx.Err() == nil && r.inventory != nil {
			lw.handOver(r.inventory, position{query.key, r.version})
		}
	}), nil
}
