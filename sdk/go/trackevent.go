package watchgate

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	pb "watchgate/watchgatev1"
)

// Observer is a key that comes back whenever something it refers to changes: usually that of the
// object to reconcile.
type Observer struct {
	// Namespace is the default namespace of its references. It may be empty.
	Namespace string
	// Name is required.
	Name string
	// Kind is free text that keeps apart observers of the same name. It may be empty.
	Kind string
}

func (o Observer) wire() *pb.Observer {
	return &pb.Observer{Namespace: o.Namespace, Name: o.Name, Kind: o.Kind}
}

func observerOf(wire *pb.Observer) Observer {
	return Observer{Namespace: wire.GetNamespace(), Name: wire.GetName(), Kind: wire.GetKind()}
}

// TrackEvent is one step of a tracker.
type TrackEvent struct {
	// Type is Triggered, Expired, ConditionChanged or Error.
	Type EventType
	// Observer is zero in a condition of the tracker's own connection. Once that is live again,
	// catch-up triggers close the gap.
	Observer Observer
	// References are those of the observer that the event is about.
	References []Query
	// Cause is set for Triggered.
	Cause TriggerCause
	// Object is set for Triggered: what changed, or for a catch-up the reference's namespace and
	// name. Its ResourceVersion, as the MinResourceVersion of a read of that kind, makes the read at
	// least as new as the trigger. A catch-up from a lagging replica has a lower one than earlier
	// triggers; [Reads] keeps the highest.
	Object corev1.ObjectReference
	// Condition is set for ConditionChanged.
	Condition Condition
	// Err is set for Error.
	Err error
}

// TriggerCause says why a trigger fired.
type TriggerCause string

const (
	// TriggerCatchUp means that anything may have changed unseen: the reference is new, or was
	// registered again.
	TriggerCatchUp TriggerCause = "CATCH_UP"
	// TriggerAdded means that an object was created, or began to match.
	TriggerAdded TriggerCause = "ADDED"
	// TriggerModified means that a matching object changed.
	TriggerModified TriggerCause = "MODIFIED"
	// TriggerDeleted means that an object was deleted, or stopped matching.
	TriggerDeleted TriggerCause = "DELETED"
)

var triggerCauses = map[pb.TriggerCause]TriggerCause{
	pb.TriggerCause_TRIGGER_CAUSE_ADDED:    TriggerAdded,
	pb.TriggerCause_TRIGGER_CAUSE_MODIFIED: TriggerModified,
	pb.TriggerCause_TRIGGER_CAUSE_DELETED:  TriggerDeleted,
}

const maxUnmerged = 1024

// trackQueue is a tracker's unread events. A tracker cannot apply backpressure, because the goroutine
// that reads events may be waiting for an Ack on the same stream. So a long queue keeps only the
// newest event per observer and reference, as a work queue does.
type trackQueue struct {
	events []*queued
	newest map[subject]*queued
}

type subject struct {
	observer  Observer
	eventType EventType
	reference string
}

type queued struct {
	subject subject
	event   TrackEvent
}

func (q *trackQueue) push(event TrackEvent, about ...*resolved) {
	s := subject{observer: event.Observer, eventType: event.Type}
	for _, query := range about {
		event.References = append(event.References, query.written())
	}
	if len(about) > 0 {
		s.reference = about[0].key
	}
	if waiting := q.newest[s]; waiting != nil && len(q.events) >= maxUnmerged {
		waiting.event = event
		return
	}
	q.newest[s] = &queued{s, event}
	q.events = append(q.events, q.newest[s])
}

func (q *trackQueue) pop() (TrackEvent, bool) {
	if len(q.events) == 0 {
		return TrackEvent{}, false
	}
	next := q.events[0]
	q.events[0] = nil
	q.events = q.events[1:]
	if q.newest[next.subject] == next {
		delete(q.newest, next.subject)
	}
	return next.event, true
}

func (q *trackQueue) forget(observer Observer) {
	q.events = slices.DeleteFunc(q.events, func(waiting *queued) bool {
		if waiting.subject.observer != observer {
			return false
		}
		delete(q.newest, waiting.subject)
		return true
	})
}
