package watchgate

import (
	"context"
	"iter"

	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/klog/v2"

	pb "watchgate/watchgatev1"
)

// Events lists and then watches: Added for each object, Synced, then every change. Unlike
// [Client.Watch], it tells when the data is stale and why an object left.
//
// It runs while it is ranged over, until the loop breaks, the context ends or an Error ends it. It
// keeps each object's last state as it was sent, so that it can turn a new snapshot into exact changes.
func (c *Client) Events(ctx context.Context, q Query) iter.Seq[Event] {
	query, err := c.resolveStream(q)
	return func(yield func(Event) bool) {
		if err != nil {
			yield(Event{Type: Error, Err: err})
			return
		}
		ctx, cancel := c.transport.bind(ctx)
		defer cancel()
		c.follow(ctx, query, func(event Event) {
			// A loop that looks only at objects would otherwise wait in silence for a gateway that is down.
			if event.Condition.State == Pending && event.Condition.Reason == ReasonDisconnected {
				logCondition(ctx, query, event.Condition)
			}
			if ctx.Err() == nil && !yield(event) {
				cancel()
			}
		})
	}
}

func (c *Client) follow(ctx context.Context, query *resolved, emit func(Event)) {
	m := newMirror(query, emit)
	cursor, waitForKind := "", query.WaitForKind
	err := c.transport.withRetry(ctx, func(call *call) error {
		call.dropHeld = m.resync.dropHeld
		stream, err := call.stub.Watch(call.ctx, &pb.WatchRequest{Query: query.wire, Cursor: cursor, WaitForKind: waitForKind, Held: m.fingerprints()})
		if err != nil {
			return err
		}
		call.opened(stream)
		for {
			response, err := receive(call, stream)
			if err != nil {
				return err
			}
			if len(response.Events) == 0 && response.ResourceVersion != "" {
				emit(Event{Type: Bookmark, ResourceVersion: response.ResourceVersion})
			}
			for _, event := range response.Events {
				m.apply(event)
			}
			// Once the kind has been seen, a reconnect waits for it rather than fail with UNKNOWN_KIND.
			cursor, waitForKind = response.Cursor, waitForKind || m.snapshots > 0
		}
	}, func(f *failure) bool {
		m.disconnect(f)
		return true
	})
	if f, ok := ownFailure(err); ok {
		emit(Event{Type: Error, Err: f})
	}
}

// Watch is [Client.Events] as Kubernetes' own interface: Added for each object, then every change.
//
// The error is for a query that cannot be sent. An error from the gateway is an Error event with a
// *metav1.Status, after which the channel closes. An object that does not decode is an Error event
// too, but the watch goes on. Conditions go to the context's logger.
func (c *Client) Watch(ctx context.Context, q Query) (watch.Interface, error) {
	query, err := c.resolveStream(q)
	if err != nil {
		return nil, err
	}
	return c.startWatcher(ctx, func(ctx context.Context, w *watcher) {
		c.follow(ctx, query, func(event Event) {
			switch event.Type {
			case Added, Modified, Deleted:
				w.send(watch.Event{Type: watch.EventType(event.Type), Object: event.Object})
			case Synced, Bookmark:
				if query.Bookmarks {
					w.send(query.decoder.bookmark(event.ResourceVersion, event.Type == Synced))
				}
			case ConditionChanged:
				logCondition(ctx, query, event.Condition)
			case Error:
				w.fail(event.Err)
			}
		})
	}), nil
}

func logCondition(ctx context.Context, query *resolved, condition Condition) {
	klog.FromContext(ctx).Info("Watchgate watch changed state", "kind", query.wire.Kind+query.wire.Resource,
		"state", condition.State, "reason", condition.Reason, "message", condition.Message)
}

// watcher is a [watch.Interface] that a function feeds.
type watcher struct {
	ctx    context.Context
	cancel context.CancelFunc
	events chan watch.Event
	done   chan struct{}
}

func (c *Client) startWatcher(ctx context.Context, feed func(context.Context, *watcher)) *watcher {
	w := &watcher{events: make(chan watch.Event), done: make(chan struct{})}
	w.ctx, w.cancel = c.transport.bind(ctx)
	go func() {
		defer close(w.done)
		defer close(w.events)
		defer w.cancel()
		feed(w.ctx, w)
	}()
	return w
}

func (w *watcher) ResultChan() <-chan watch.Event { return w.events }

// Stop returns with the channel closed. It needs no draining, and is safe more than once.
func (w *watcher) Stop() {
	w.cancel()
	<-w.done
}

// send drops the event only if the watcher has ended, and then drops all later ones too.
func (w *watcher) send(event watch.Event) {
	if w.ctx.Err() != nil {
		return
	}
	select {
	case w.events <- event:
	case <-w.ctx.Done():
	}
}

// fail sends an Error event, and ends the watch unless the error is about one object.
func (w *watcher) fail(err error) {
	status := asFailure(err).Status()
	w.send(watch.Event{Type: watch.Error, Object: &status})
	if !isBadObject(err) {
		w.cancel()
	}
}
