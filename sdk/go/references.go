package watchgate

import (
	"cmp"
	"maps"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	corev1 "k8s.io/api/core/v1"

	pb "watchgate/watchgatev1"
)

// change is one request about one observer.
type change struct {
	observer Observer
	mode     pb.Mode
	queries  []*resolved
	lease    time.Duration
}

// split makes as many changes as it takes to stay under the size limit.
func (c change) split() []change {
	var parts []change
	all, start, size := c.queries, 0, 0
	for i, query := range all {
		// Counting a minimum size per item also keeps a request under the gateway's limit on items.
		itemSize := max(len(query.key), 18)
		if size += itemSize; size > maxRequestBytes {
			c.queries = all[start:i]
			parts = append(parts, c)
			start, size = i, itemSize
		}
	}
	c.queries = all[start:]
	return append(parts, c)
}

func (c change) request() *pb.TrackRequest {
	request := &pb.TrackRequest{Observer: c.observer.wire(), Mode: c.mode, AllowWholeKind: c.mode == pb.Mode_MODE_REMOVE}
	for _, query := range c.queries {
		request.References = append(request.References, query.wire)
		request.AllowWholeKind = request.AllowWholeKind || query.wholeKind
	}
	if c.lease > 0 {
		request.Lease = durationpb.New(c.lease)
	}
	return request
}

// references is a tracker's stream handler: its acknowledged references, and their unread events.
type references struct {
	observers map[Observer]*observed
	unread    trackQueue
	lost      bool
	written   writes
	// refused is the references that are being retried, by their keys.
	refused    map[Observer]map[string]*refusal
	retryLater scheduler[pb.TrackRequest]
}

type observed struct {
	// references is keyed by the queries' keys.
	references map[string]reference
	versions   map[writtenKind]versions
}

// versions are the highest and the latest resourceVersion that triggers of one kind have carried.
// They differ after a failover to a lagging replica, or after etcd was restored.
type versions struct{ highest, last string }

// newer compares decimal numbers, by length first.
func newer(a, b string) string {
	if compareVersions(a, b) > 0 {
		return a
	}
	return b
}

func compareVersions(a, b string) int {
	return cmp.Or(cmp.Compare(len(a), len(b)), cmp.Compare(a, b))
}

type reference struct {
	query *resolved
	// expires is zero without a lease.
	expires time.Time
}

type writtenKind struct{ apiVersion, kind, resource string }

func kindOf(wire *pb.Query) writtenKind {
	return writtenKind{wire.GetApiVersion(), wire.GetKind(), wire.GetResource()}
}

func newReferences() *references {
	return &references{
		observers: map[Observer]*observed{}, unread: trackQueue{newest: map[subject]*queued{}},
		written: writes{}, refused: map[Observer]map[string]*refusal{},
	}
}

// allExcept returns the observer's references that are not listed.
func (r *references) allExcept(observer Observer, listed []*resolved) []*resolved {
	held := r.observers[observer]
	if held == nil {
		return nil
	}
	others := maps.Clone(held.references)
	for _, query := range listed {
		delete(others, query.key)
	}
	var queries []*resolved
	for _, ref := range others {
		queries = append(queries, ref.query)
	}
	return queries
}

// versionFor returns the version that a read needs to be as new as the observer's triggers of
// that kind.
func (r *references) versionFor(observer Observer, wire *pb.Query) string {
	if held := r.observers[observer]; held != nil {
		return held.versions[kindOf(wire)].highest
	}
	return ""
}

// fallBackToLastVersion forgets the highest version, which a restored cluster may never reach.
func (r *references) fallBackToLastVersion(observer Observer, wire *pb.Query) {
	if held := r.observers[observer]; held != nil {
		last := held.versions[kindOf(wire)].last
		held.versions[kindOf(wire)] = versions{last, last}
	}
}

// apply records an acknowledged change. It deletes from rejected what it will retry.
func (r *references) apply(c change, rejected rejections, now time.Time) {
	held := r.observers[c.observer]
	if held == nil {
		held = &observed{references: map[string]reference{}, versions: map[writtenKind]versions{}}
		r.observers[c.observer] = held
	}
	if c.mode == pb.Mode_MODE_REPLACE {
		clear(held.references)
		if len(c.queries) == 0 {
			r.unread.forget(c.observer)
		}
	}
	var expires time.Time
	if c.lease > 0 {
		expires = now.Add(c.lease)
	}
	for i, query := range c.queries {
		if rejected[i] != nil && !r.retries(rejected[i]) || c.mode == pb.Mode_MODE_REMOVE {
			delete(held.references, query.key)
			continue
		}
		held.references[query.key] = reference{query, expires}
		if rejected[i] != nil {
			r.fail(c.observer, query.key, rejected[i])
			delete(rejected, i)
		}
	}
	r.prune(c.observer)
}

// find returns a reference, whose query is nil if the observer lacks it.
func (r *references) find(observer Observer, key string) reference {
	if held := r.observers[observer]; held != nil {
		return held.references[key]
	}
	return reference{}
}

// prune drops what is kept about references that an observer no longer has.
func (r *references) prune(observer Observer) {
	maps.DeleteFunc(r.refused[observer], func(key string, _ *refusal) bool { return r.find(observer, key).query == nil })
	if len(r.refused[observer]) == 0 {
		delete(r.refused, observer)
	}
	if len(r.observers[observer].references) == 0 {
		delete(r.observers, observer)
	}
}

// end removes a reference, and says why with an event.
func (r *references) end(event TrackEvent, key string) {
	held := r.observers[event.Observer]
	if held == nil || held.references[key].query == nil {
		return
	}
	r.unread.push(event, held.references[key].query)
	delete(held.references, key)
	r.prune(event.Observer)
	if event.Type == Expired && len(held.references) == 0 {
		// With a lease, nobody need call Forget.
		r.written.dropOld(event.Observer, time.Now())
	}
}

// remaining gives each reference what is left of its lease, so that a reconnect renews nothing.
func (r *references) remaining(now time.Time) []change {
	var changes []change
	for observer, held := range r.observers {
		byLease := map[time.Duration][]*resolved{}
		for key, ref := range held.references {
			switch left := ref.expires.Sub(now); {
			case ref.expires.IsZero():
				byLease[0] = append(byLease[0], ref.query)
			case left > 0:
				byLease[left] = append(byLease[left], ref.query)
			default:
				r.end(TrackEvent{Type: Expired, Observer: observer}, key)
			}
		}
		for lease, queries := range byLease {
			changes = append(changes, change{observer, pb.Mode_MODE_ADD, queries, lease}.split()...)
		}
	}
	return changes
}

func (r *references) restore() []*command[pb.TrackRequest] {
	var commands []*command[pb.TrackRequest]
	for _, c := range r.remaining(time.Now()) {
		commands = append(commands, r.resend(c))
	}
	return commands
}

func (r *references) resend(c change) *command[pb.TrackRequest] {
	return &command[pb.TrackRequest]{request: c.request(), apply: func(rejected rejections) {
		for i, query := range c.queries {
			if rejected[i] != nil {
				r.fail(c.observer, query.key, rejected[i])
			}
		}
	}}
}

func (r *references) receive(response *pb.TrackResponse, acknowledge func(*pb.Ack)) {
	if r.lost {
		r.lost = false
		r.unread.push(TrackEvent{Type: ConditionChanged, Condition: Condition{State: Live, Reason: ReasonLoaded, Message: "reconnected"}})
	}
	for _, event := range response.Events {
		switch event := event.GetEvent().(type) {
		case *pb.TrackEvent_Ack:
			acknowledge(event.Ack)
		case *pb.TrackEvent_Trigger:
			r.takeTrigger(event.Trigger)
		case *pb.TrackEvent_Expired:
			r.end(TrackEvent{Type: Expired, Observer: observerOf(event.Expired.GetObserver())}, keyOf(event.Expired.GetReference()))
		case *pb.TrackEvent_Condition:
			r.takeCondition(event.Condition)
		}
	}
}

func (r *references) takeTrigger(trigger *pb.Trigger) {
	observer, object := observerOf(trigger.GetObserver()), trigger.GetObject()
	r.accepted(observer, trigger.GetReferences()...)
	r.unread.push(TrackEvent{
		Type:     Triggered,
		Observer: observer,
		Cause:    cmp.Or(triggerCauses[trigger.GetCause()], TriggerCatchUp),
		Object: corev1.ObjectReference{
			APIVersion: object.GetApiVersion(), Kind: object.GetKind(),
			Namespace: object.GetNamespace(), Name: object.GetName(),
			ResourceVersion: trigger.GetResourceVersion(),
		},
	}, r.recordVersion(observer, trigger.GetResourceVersion(), trigger.GetReferences()...)...)
}

func (r *references) takeCondition(news *pb.ReferenceCondition) {
	observer, wire := observerOf(news.GetObserver()), news.GetCondition()
	if wire.GetState() == pb.State_STATE_FAILED {
		r.fail(observer, keyOf(news.GetReference()), rejectionError(wire.Reason, wire.Message))
	} else if condition, known := conditionOf(wire); known {
		r.accepted(observer, news.GetReference())
		about := r.recordVersion(observer, news.GetResourceVersion(), news.GetReference())
		if condition.Reason == ReasonRelisted {
			r.fallBackToLastVersion(observer, news.GetReference())
		}
		if condition.Reason != "UNCHANGED" {
			r.unread.push(TrackEvent{Type: ConditionChanged, Observer: observer, Condition: condition}, about...)
		}
	}
}

// recordVersion records a resourceVersion for the references' kinds, and returns their queries.
func (r *references) recordVersion(observer Observer, version string, wires ...*pb.Query) []*resolved {
	held := r.observers[observer]
	if held == nil {
		return nil
	}
	var queries []*resolved
	for _, wire := range wires {
		if version != "" {
			held.versions[kindOf(wire)] = versions{newer(held.versions[kindOf(wire)].highest, version), version}
		}
		if ref, ok := held.references[keyOf(wire)]; ok {
			queries = append(queries, ref.query)
		}
	}
	return queries
}

func (r *references) dropHeld() bool { return false }

func (r *references) disconnected(f *failure) {
	if !r.lost {
		r.lost = true
		r.unread.push(TrackEvent{Type: ConditionChanged, Condition: Condition{State: Stale, Reason: f.reason, Message: f.message}})
	}
}

func (r *references) failed(f *failure) {
	for observer, held := range r.observers {
		for key := range held.references {
			r.end(TrackEvent{Type: Error, Observer: observer, Err: f}, key)
		}
	}
}

func (r *references) backlog() int { return 0 }
