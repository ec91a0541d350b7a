package watchgate

import (
	"context"

	pb "watchgate/watchgatev1"
)

// BoundTracker is a [Tracker] for one observer. It puts every reference and read in that observer's
// namespace, whatever the query says, so that a name which a tenant wrote stays within theirs. A
// cluster-scoped kind has no namespace, so do not let a tenant choose the kind.
type BoundTracker struct {
	tracker  *Tracker
	observer Observer
}

// Bind confines references to the namespace of an observer, which must have one.
func (t *Tracker) Bind(observer Observer) *BoundTracker {
	return &BoundTracker{t, observer}
}

// Track is [Tracker.Track], confined.
func (b *BoundTracker) Track(ctx context.Context, references ...Query) error {
	return b.change(ctx, pb.Mode_MODE_ADD, references)
}

// Untrack is [Tracker.Untrack], confined.
func (b *BoundTracker) Untrack(ctx context.Context, references ...Query) error {
	return b.change(ctx, pb.Mode_MODE_REMOVE, references)
}

// Replace is [Tracker.Replace], confined.
func (b *BoundTracker) Replace(ctx context.Context, references ...Query) error {
	return b.change(ctx, pb.Mode_MODE_REPLACE, references)
}

// Begin is [Tracker.Begin], confined.
func (b *BoundTracker) Begin() *Reads {
	reads := b.tracker.Begin(b.observer)
	reads.confined = true
	return reads
}

func (b *BoundTracker) change(ctx context.Context, mode pb.Mode, references []Query) (err error) {
	confined := make([]Query, len(references))
	for i, reference := range references {
		if confined[i], err = confine(reference, b.observer); err != nil {
			return err
		}
	}
	return b.tracker.change(ctx, b.observer, mode, confined)
}

// confine fails if the observer's namespace would select several, as an empty one does.
func confine(q Query, observer Observer) (Query, error) {
	q.NamespaceSelector = ""
	confined, err := q.InNamespaces(observer.Namespace)
	if err != nil {
		return q, newError(ReasonInvalidQuery, "cannot confine to the observer's namespace: %q is not the name of one", observer.Namespace)
	}
	return confined, nil
}
