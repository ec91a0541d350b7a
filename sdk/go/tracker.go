package watchgate

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"time"

	pb "watchgate/watchgatev1"
)

// The gateway's limit on each field of an observer.
const maxObserverField = 1 << 10

// Tracker tells observers when something that they refer to changes. It is safe for concurrent use,
// also from within a loop over its events.
//
// A reference is a [Query] with a name, a selector, a filter or an owner; without a Namespace or a
// NamespaceSelector it takes its observer's namespace. Neither the object nor its kind need exist.
// A new reference fires once to catch up, and then on every change. After a reconnect the tracker
// registers again whatever has not expired. Each call waits for the gateway's answer, also across
// an outage; if its context ends first, it may still apply.
type Tracker struct {
	client     *Client
	lease      time.Duration
	references *references
	stream     *bidiStream[pb.TrackRequest, pb.TrackResponse]
}

// Tracker starts a tracker, which runs until the context ends.
//
// With a lease, a reference lasts that long after it was last tracked. The tracker never renews one
// by itself: reconciling does, so reconcile more often than that. With a lease of 0, a reference
// lasts until it is untracked or its observer forgotten.
func (c *Client) Tracker(ctx context.Context, lease time.Duration) *Tracker {
	r := newReferences()
	return &Tracker{client: c, lease: lease, references: r, stream: startBidiStream(ctx, c.transport, r, pb.WatchServiceClient.Track)}
}

// RetryRefusals makes the tracker keep a reference that the gateway refuses, for any reason but
// [ReasonInvalidQuery], and retry it after a delay that grows from 0.5 s to 30 s. The same goes for
// its whole stream. A refusal is then a condition rather than an error, and a catch-up follows when
// it ends. ctrlsource turns this on.
func (t *Tracker) RetryRefusals() {
	t.stream.update(func() { t.stream.retrying, t.references.retryLater = true, t.stream.retryLater })
}

// Track adds references, or renews them without firing. Those that the gateway rejects are joined
// in the error; the others apply.
func (t *Tracker) Track(ctx context.Context, observer Observer, references ...Query) error {
	return t.change(ctx, observer, pb.Mode_MODE_ADD, references)
}

// Untrack removes references, if the observer has them as written.
func (t *Tracker) Untrack(ctx context.Context, observer Observer, references ...Query) error {
	return t.change(ctx, observer, pb.Mode_MODE_REMOVE, references)
}

// Replace is [Tracker.Track], and removes the observer's other references.
func (t *Tracker) Replace(ctx context.Context, observer Observer, references ...Query) error {
	return t.change(ctx, observer, pb.Mode_MODE_REPLACE, references)
}

// Forget removes all of an observer's references, its unread events and what it wrote.
func (t *Tracker) Forget(ctx context.Context, observer Observer) error {
	t.stream.update(func() { delete(t.references.written, observer) })
	return t.Replace(ctx, observer)
}

// Events yields the tracker's events, until the context or the tracker ends. While many go unread,
// those of one observer and reference merge. Each is yielded once, so a later loop continues where
// an earlier one stopped.
func (t *Tracker) Events(ctx context.Context) iter.Seq[TrackEvent] {
	return func(yield func(TrackEvent) bool) {
		var next TrackEvent
		t.stream.drain(ctx,
			func() (found bool) { next, found = t.references.unread.pop(); return found },
			func() bool { return yield(next) })
	}
}

// Err returns why the whole tracker has ended, or nil while it runs.
func (t *Tracker) Err() error {
	return t.stream.failure()
}

func (t *Tracker) check(observer Observer) error {
	// A huge observer would make a request too large, which ends the stream for all the others.
	if observer.Name == "" || max(len(observer.Namespace), len(observer.Name), len(observer.Kind)) > maxObserverField {
		return newError(ReasonInvalidQuery, "an observer needs a name, and each of its fields is at most 1 KiB")
	}
	if err := sendable(observer.wire()); err != nil {
		return err
	}
	if t.lease < 0 {
		return newError(ReasonInvalidConfig, "the tracker's lease, %s, is negative", t.lease)
	}
	return nil
}

func (t *Tracker) change(ctx context.Context, observer Observer, mode pb.Mode, references []Query) error {
	if err := t.check(observer); err != nil {
		return err
	}
	queries := make([]*resolved, len(references))
	for i, reference := range references {
		var err error
		if queries[i], err = t.client.resolve(reference); err != nil {
			return fmt.Errorf("reference %d: %w", i, err)
		}
	}
	if mode == pb.Mode_MODE_REPLACE {
		return t.replace(ctx, observer, queries)
	}
	return t.send(ctx, change{observer, mode, queries, t.lease}, "")
}

// trackRead adds the reference of a read whose answer had this etag, if any.
func (t *Tracker) trackRead(ctx context.Context, observer Observer, query *resolved, etag string) error {
	t.stream.Lock()
	held := t.references.find(observer, query.key).query != nil && t.stream.changing[observer] == 0
	refused := t.references.refused[observer][query.key] != nil
	t.stream.Unlock()
	if refused {
		// Only its catch-up shows that the reference has been accepted.
		etag = ""
	} else if held && t.lease == 0 {
		return nil
	}
	return t.send(ctx, change{observer, pb.Mode_MODE_ADD, []*resolved{query}, t.lease}, etag)
}

func (t *Tracker) replace(ctx context.Context, observer Observer, queries []*resolved) error {
	whole := change{observer, pb.Mode_MODE_REPLACE, queries, t.lease}
	if len(whole.split()) > 1 {
		// A REPLACE cannot be split: its first request would remove the other references, which
		// would then fire as new. So remove the unlisted ones, and add the rest.
		t.stream.Lock()
		unlisted := t.references.allExcept(observer, queries)
		t.stream.Unlock()
		if err := t.send(ctx, change{observer, pb.Mode_MODE_REMOVE, unlisted, 0}, ""); err != nil {
			return err
		}
		whole.mode = pb.Mode_MODE_ADD
	}
	return t.send(ctx, whole, "")
}

func (t *Tracker) send(ctx context.Context, whole change, etag string) error {
	var errs []error
	offset := 0
	for _, c := range whole.split() {
		request := c.request()
		request.Etag = etag
		rejected, err := t.stream.request(ctx, c.observer, request, func(rejected rejections) { t.references.apply(c, rejected, time.Now()) })
		if err != nil {
			return err
		}
		for i := range c.queries {
			if rejected[i] != nil {
				errs = append(errs, fmt.Errorf("reference %d: %w", offset+i, rejected[i]))
			}
		}
		offset += len(c.queries)
	}
	return errors.Join(errs...)
}
