package watchgate

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/runtime"
)

// A reference needs a name, a selector, a filter or an owner. Every object passes this one.
const everything = "metadata.name!="

// Reads is one reconcile of one observer, in which reads become dependencies. It is safe for
// concurrent use.
//
// Each read is tracked before it is made, so no change slips between the two, and is at least as
// new as the observer's triggers of that kind. A query without a Namespace or a NamespaceSelector
// takes the observer's namespace.
//
// Call [Reads.Finish] on success. On failure just return: all references then stay.
type Reads struct {
	tracker  *Tracker
	observer Observer

	mu   sync.Mutex
	read map[string]Query
}

// Begin starts a reconcile. Run one at a time per observer, as a work queue does.
func (t *Tracker) Begin(observer Observer) *Reads {
	return &Reads{tracker: t, observer: observer, read: map[string]Query{}}
}

// Get tracks one object, even if it does not exist, and reads it as [Client.Get] does.
func (r *Reads) Get(ctx context.Context, q Query, into runtime.Object) (ReadInfo, error) {
	q.Type = into
	return r.dependOn(ctx, q, func(q Query) (ReadInfo, error) { return r.tracker.client.Get(ctx, q, into) })
}

// List tracks a selection, and reads it as [Client.List] does.
func (r *Reads) List(ctx context.Context, q Query, into runtime.Object) (ReadInfo, error) {
	var err error
	if q.Type, err = itemOf(into); err != nil {
		return ReadInfo{}, err
	}
	if cmp.Or(q.Name, q.LabelSelector, q.FieldSelector, q.Filter, q.NamespaceSelector, string(q.OwnerUID)) == "" {
		q.FieldSelector = everything
	}
	return r.dependOn(ctx, q, func(q Query) (ReadInfo, error) { return r.tracker.client.List(ctx, q, into) })
}

// Finish makes what was read the observer's only references, and renews them.
func (r *Reads) Finish(ctx context.Context) error {
	r.mu.Lock()
	read := slices.Collect(maps.Values(r.read))
	r.mu.Unlock()
	return r.tracker.Replace(ctx, r.observer, read...)
}

// dependOn tracks a query, and then reads it.
func (r *Reads) dependOn(ctx context.Context, q Query, read func(Query) (ReadInfo, error)) (ReadInfo, error) {
	query, err := r.tracker.client.resolve(q)
	if err != nil {
		return ReadInfo{}, err
	}
	// The caller goes on to fill and change the object in q.Type, so the reference gets its own.
	reference := query.written()
	reference.Type = query.decoder.empty()
	reference.Type.GetObjectKind().SetGroupVersionKind(query.decoder.kind)
	if err := r.tracker.Track(ctx, r.observer, reference); err != nil {
		return ReadInfo{}, err
	}
	r.mu.Lock()
	r.read[query.key] = reference
	r.mu.Unlock()

	r.tracker.stream.Lock()
	q.MinResourceVersion = newer(q.MinResourceVersion, r.tracker.references.versionFor(r.observer, query.wire))
	r.tracker.stream.Unlock()
	if q.NamespaceSelector == "" {
		q.Namespace = cmp.Or(q.Namespace, r.observer.Namespace)
	}
	info, err := read(q)
	if ReasonOf(err) == ReasonNotCaughtUp {
		r.tracker.stream.update(func() { r.tracker.references.fallBackToLastVersion(r.observer, query.wire) })
	}
	return info, err
}
