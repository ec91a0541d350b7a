package watchgate

import (
	"k8s.io/apimachinery/pkg/runtime"

	pb "watchgate/watchgatev1"
)

// EventType says what an [Event] or a [TrackEvent] is. Skip those that you do not know.
type EventType string

const (
	// Added means that an object exists, or began to match.
	Added EventType = "ADDED"
	// Modified means that an object changed.
	Modified EventType = "MODIFIED"
	// Deleted means that an object left the watch.
	Deleted EventType = "DELETED"
	// Synced means that every object that existed has been added. It comes once, and again only
	// when a kind that went away has returned, or a registrar's entry has a new query.
	Synced EventType = "SYNCED"
	// Bookmark means that the watch is idle, and has reached a resourceVersion.
	Bookmark EventType = "BOOKMARK"
	// ConditionChanged means that the stream became [Pending], [Live] or [Stale].
	ConditionChanged EventType = "CONDITION"
	// Error means that the watch, entry or reference is gone, unless the reason is
	// [ReasonUndecodable]. A transient error is a condition instead.
	Error EventType = "ERROR"
	// Triggered means that something an observer refers to has changed.
	Triggered EventType = "TRIGGER"
	// Expired means that a reference was not renewed within its lease, and is gone.
	Expired EventType = "EXPIRED"
)

// Event is one step of a watch.
//
// For each object, Added comes only when it is absent, and Modified and Deleted only when it is
// present, across reconnects too. A new UID under an old name is Deleted, then Added.
type Event struct {
	Type EventType
	// Object is set for Added, Modified and Deleted, and is the caller's to keep or change.
	Object runtime.Object
	// Cause is set for Deleted.
	Cause DeletionCause
	// ResourceVersion is set for Synced and Bookmark.
	ResourceVersion string
	// Condition is set for ConditionChanged.
	Condition Condition
	// Err is set for Error.
	Err error

	old state
}

// Old decodes the state that a Modified event replaces. For other events it is nil.
func (e Event) Old() runtime.Object {
	if e.old.raw == nil {
		return nil
	}
	return e.old.object()
}

// state is a version of an object that has been delivered, and so decodes.
type state struct {
	raw     *pb.KubeObject
	decoder *decoder
}

func (s state) object() runtime.Object {
	object, _ := s.decoder.decode(s.raw)
	return object
}

// DeletionCause says why an object left a watch.
type DeletionCause string

const (
	// DeletionObserved means that it was deleted.
	DeletionObserved DeletionCause = "DELETED"
	// DeletionInferred means that it was deleted while nobody was watching.
	DeletionInferred DeletionCause = "INFERRED"
	// DeletionUnselected means that it no longer matches the query.
	DeletionUnselected DeletionCause = "UNSELECTED"
	// DeletionUnserved means that its kind or version is no longer served. It may still exist.
	DeletionUnserved DeletionCause = "UNSERVED"
	// DeletionMissing means that a later snapshot lacked it: it was deleted or unselected.
	DeletionMissing DeletionCause = "MISSING"
)

var deletionCauses = map[pb.DeletionCause]DeletionCause{
	pb.DeletionCause_DELETION_CAUSE_DELETED:    DeletionObserved,
	pb.DeletionCause_DELETION_CAUSE_INFERRED:   DeletionInferred,
	pb.DeletionCause_DELETION_CAUSE_UNSELECTED: DeletionUnselected,
	pb.DeletionCause_DELETION_CAUSE_UNSERVED:   DeletionUnserved,
}

// State is the health of a stream's data.
type State string

const (
	// Pending means that nothing is loaded, which is not the same as empty.
	Pending State = "PENDING"
	// Live means that the data follows the cluster.
	Live State = "LIVE"
	// Stale means that the data may be old. The stream heals by itself.
	Stale State = "STALE"
)

var states = map[pb.State]State{pb.State_STATE_PENDING: Pending, pb.State_STATE_LIVE: Live, pb.State_STATE_STALE: Stale}

// Condition is a change of [State].
type Condition struct {
	State  State
	Reason Reason
	// Message is the cause, for people.
	Message string
}

// LeavesOutNamespaces reports that the data is live, but lacks the namespaces of a
// NamespaceSelector that the caller or the gateway may not read. The message names them.
func (c Condition) LeavesOutNamespaces() bool {
	return c.State == Live && (c.Reason == ReasonForbidden || c.Reason == ReasonGatewayForbidden)
}

// repeats reports whether c adds nothing to the condition before it.
func (c Condition) repeats(last Condition) bool {
	return c.State == last.State && c.Reason == last.Reason && (!c.LeavesOutNamespaces() || c.Message == last.Message)
}

// healthy reports whether the data is live and complete.
func (c Condition) healthy() bool {
	return c.State == Live && !c.LeavesOutNamespaces()
}

// conditionOf returns false for STATE_FAILED and for states that this version does not know.
func conditionOf(wire *pb.Condition) (Condition, bool) {
	state, known := states[wire.GetState()]
	return Condition{State: state, Reason: Reason(wire.GetReason()), Message: wire.GetMessage()}, known
}
