package watchgate

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	pb "watchgate/watchgatev1"
)

// Reads is one reconcile of one observer, in which reads become dependencies. It is safe for
// concurrent use.
//
// A read triggers the observer only if its answer changes, and no change is missed. It is at least
// as new as the observer's triggers and writes of that kind. A query without a Namespace or a
// NamespaceSelector takes the observer's namespace.
//
// Call [Reads.Finish] on success. On failure just return: all references then stay.
type Reads struct {
	tracker  *Tracker
	observer Observer
	confined bool

	mu   sync.Mutex
	read map[string]*resolved
	// A *sync.Mutex by reference. Only its first etag counts, so that must be of its oldest read.
	turns sync.Map
}

// Begin starts a reconcile. Run one at a time per observer, as a work queue does.
func (t *Tracker) Begin(observer Observer) *Reads {
	return &Reads{tracker: t, observer: observer, read: map[string]*resolved{}}
}

// Get tracks one object, even if it does not exist, and reads it as [Client.Get] does.
func (r *Reads) Get(ctx context.Context, q Query, into runtime.Object) (ReadInfo, error) {
	if into == nil {
		return ReadInfo{}, errNoObject
	}
	q.Type = into
	query, found, err := r.dependOn(ctx, q, false, r.tracker.client.get)
	if err != nil {
		return ReadInfo{}, err
	}
	return found.info(), found.decodeOne(into, query)
}

// List tracks a selection, and reads it as [Client.List] does.
func (r *Reads) List(ctx context.Context, q Query, into runtime.Object) (ReadInfo, error) {
	var err error
	if q.Type, err = itemOf(into); err != nil {
		return ReadInfo{}, err
	}
	query, found, err := r.dependOn(ctx, q, true, r.tracker.client.list)
	if err != nil {
		return ReadInfo{}, err
	}
	return found.info(), found.decodeAll(into, query.decoder)
}

// Wrote makes the observer's later reads of this object's kind include the write, in later
// reconciles too, until [Tracker.Forget]. Pass the object as a create, update or patch returned it.
func (r *Reads) Wrote(object runtime.Object) error {
	d, err := newDecoder(r.tracker.client.scheme, Query{Type: object})
	if err != nil {
		return err
	}
	version := object.(metav1.Object).GetResourceVersion()
	if version == "" {
		return newError(ReasonInvalidQuery, "the %s has no resourceVersion: pass the object that the write returned", d.kind.Kind)
	}
	r.tracker.stream.Lock()
	defer r.tracker.stream.Unlock()
	r.tracker.references.written.record(r.observer, d.kind, version, time.Now())
	return nil
}

// Finish makes what was read the observer's only references, and renews them.
func (r *Reads) Finish(ctx context.Context) error {
	if err := r.tracker.check(r.observer); err != nil {
		return err
	}
	r.mu.Lock()
	read := slices.Collect(maps.Values(r.read))
	r.mu.Unlock()
	return r.tracker.replace(ctx, r.observer, read)
}

// dependOn reads a query, and then tracks it from that answer on. A read that fails is tracked too,
// so that the observer is triggered when, say, its kind appears.
func (r *Reads) dependOn(ctx context.Context, q Query, wholeKind bool, read reader) (*resolved, listing, error) {
	reference, err := r.resolve(q)
	if err != nil {
		return nil, listing{}, err
	}
	reference.wholeKind = wholeKind
	turn, _ := r.turns.LoadOrStore(reference.key, &sync.Mutex{})
	turn.(*sync.Mutex).Lock()
	defer turn.(*sync.Mutex).Unlock()
	found, readErr := r.fetch(ctx, reference, read)
	if readErr != nil {
		found = listing{}
	}
	err = r.tracker.trackRead(ctx, r.observer, reference, found.etag)
	if err == nil {
		r.mu.Lock()
		r.read[reference.key] = reference
		r.mu.Unlock()
		if ReasonOf(readErr) == ReasonDisconnected {
			// Tracking has waited for the gateway to come back.
			found, readErr = r.fetch(ctx, reference, read)
		}
	}
	return reference, found, cmp.Or(readErr, err)
}

func (r *Reads) resolve(q Query) (*resolved, error) {
	err := r.tracker.check(r.observer)
	if err == nil && r.confined {
		q, err = confine(q, r.observer)
	}
	if err != nil {
		return nil, err
	}
	reference, err := r.tracker.client.resolve(q)
	if err != nil {
		return nil, err
	}
	// The caller goes on to fill and change the object in q.Type, so the reference gets its own.
	reference.Type = reference.decoder.empty()
	reference.Type.GetObjectKind().SetGroupVersionKind(reference.decoder.kind)
	return reference, nil
}

// fetch reads what a reference selects, no older than what the observer has seen or written.
func (r *Reads) fetch(ctx context.Context, reference *resolved, read reader) (listing, error) {
	q, stream, references := reference.Query, r.tracker.stream, r.tracker.references
	if q.NamespaceSelector == "" {
		q.Namespace = cmp.Or(q.Namespace, r.observer.Namespace)
	}
	query, err := r.tracker.client.resolve(q)
	if err != nil {
		return listing{}, err
	}
	stream.Lock()
	request := &pb.ListRequest{
		Query:              query.wire,
		MinResourceVersion: newer(q.MinResourceVersion, references.versionFor(r.observer, query.wire)),
		Written:            references.written.wire(r.observer),
	}
	stream.Unlock()
	found, err := read(ctx, request)
	if ReasonOf(err) == ReasonNotCaughtUp {
		stream.update(func() {
			references.fallBackToLastVersion(r.observer, query.wire)
			references.written.dropOld(r.observer, time.Now())
		})
	}
	return found, err
}
