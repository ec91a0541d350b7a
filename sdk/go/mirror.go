package watchgate

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"k8s.io/client-go/tools/cache"

	pb "watchgate/watchgatev1"
)

// mirror is what the caller has been told. It turns what any number of connections deliver into one
// exact series of events.
type mirror struct {
	query *resolved
	emit  func(Event)
	held  map[cache.ObjectName]held

	snapshots  int
	inSnapshot bool
	fragments  fragments
	loaded     bool
	// trouble is the caller's latest condition, unless that was live.
	trouble Condition
	// gatewayTroubled is set while the present connection's latest condition is not live.
	gatewayTroubled bool
	// owesResynced is set from a later snapshot's differences until a live condition says so.
	owesResynced bool
}

type held struct {
	latest *pb.KubeObject
	// delivered is the latest state that decoded, if any did.
	delivered state
	// snapshot is the last one that had the object.
	snapshot int
}

func newMirror(query *resolved, emit func(Event)) *mirror {
	return &mirror{query: query, emit: emit, held: map[cache.ObjectName]held{}}
}

func (m *mirror) apply(event *pb.Event) {
	switch event := event.GetEvent().(type) {
	case *pb.Event_Snapshot:
		m.snapshots++
		m.inSnapshot, m.fragments = true, nil
	case *pb.Event_Synced:
		m.sync(event.Synced.GetResourceVersion())
	case *pb.Event_Added:
		m.put(m.fragments.join(event.Added))
	case *pb.Event_Modified:
		m.put(m.fragments.join(event.Modified))
	case *pb.Event_Deleted:
		m.remove(m.fragments.join(event.Deleted.GetObject()), cmp.Or(deletionCauses[event.Deleted.GetCause()], DeletionMissing))
	case *pb.Event_Condition:
		if condition, known := conditionOf(event.Condition); known {
			m.gatewayTroubled = condition.State != Live
			// Inside a snapshot the caller is not live until its deletions, at Synced.
			if m.gatewayTroubled || !m.inSnapshot {
				m.report(condition)
			}
		}
	case *pb.Event_Fragment:
		m.fragments = append(m.fragments, event.Fragment.GetJson()...)
	}
}

// disconnect notes that the connection is gone, and the next will resume from the last cursor.
func (m *mirror) disconnect(f *failure) {
	m.inSnapshot, m.gatewayTroubled, m.fragments = false, false, nil
	m.report(Condition{State: Pending, Reason: f.reason, Message: f.message})
}

// expect changes the query, so the next snapshot is a first one.
func (m *mirror) expect(query *resolved) {
	m.query, m.loaded, m.inSnapshot, m.gatewayTroubled = query, false, false, false
}

func (m *mirror) put(raw *pb.KubeObject) {
	name := nameOf(raw)
	old := m.held[name]
	if old.latest != nil && old.latest.GetUid() != raw.GetUid() {
		cause := DeletionInferred
		if !m.loaded {
			// It may be left from another query, of another kind, and still exist.
			cause = DeletionMissing
		}
		m.remove(old.latest, cause)
		old = held{}
	}
	now := held{latest: raw, delivered: old.delivered, snapshot: m.snapshots}
	if old.latest != nil && m.same(old.latest, raw) {
		now.latest = old.latest
	} else if object, err := m.query.decoder.decode(raw); err != nil {
		m.emit(Event{Type: Error, Err: err})
	} else {
		event := Event{Type: Added, Object: object}
		if old.delivered.raw != nil {
			event.Type, event.old = Modified, old.delivered
		}
		now.delivered = state{raw, &m.query.decoder}
		m.emit(event)
	}
	m.held[name] = now
}

// same ignores the version where the gateway does, as it never sent those changes.
func (m *mirror) same(a, b *pb.KubeObject) bool {
	if !m.inSnapshot || m.query.View == 0 && len(m.query.Fields) == 0 {
		return a.GetJson() == b.GetJson()
	}
	unversioned := func(raw *pb.KubeObject) string {
		return strings.Replace(raw.GetJson(), `"resourceVersion":"`+raw.GetResourceVersion()+`"`, "", 1)
	}
	return unversioned(a) == unversioned(b)
}

func (m *mirror) remove(last *pb.KubeObject, cause DeletionCause) {
	name := nameOf(last)
	delivered := m.held[name].delivered
	delete(m.held, name)
	if delivered.raw == nil {
		return
	}
	object, err := delivered.decoder.decode(last)
	if err != nil {
		object = delivered.object()
	}
	m.emit(Event{Type: Deleted, Object: object, Cause: cause})
}

func (m *mirror) removeUnseenSince(snapshot int, cause DeletionCause) {
	var gone []*pb.KubeObject
	for _, object := range m.held {
		if object.snapshot < snapshot {
			gone = append(gone, object.latest)
		}
	}
	slices.SortFunc(gone, func(a, b *pb.KubeObject) int {
		return cmp.Or(cmp.Compare(a.GetNamespace(), b.GetNamespace()), cmp.Compare(a.GetName(), b.GetName()))
	})
	for _, raw := range gone {
		m.remove(raw, cause)
	}
}

func (m *mirror) sync(version string) {
	if m.inSnapshot {
		m.removeUnseenSince(m.snapshots, DeletionMissing)
	}
	m.owesResynced = m.owesResynced || m.inSnapshot && m.loaded
	if !m.gatewayTroubled && (m.owesResynced || m.trouble.State != "") {
		m.report(Condition{State: Live, Reason: ReasonLoaded, Message: "following the cluster"})
	}
	if !m.loaded {
		m.emit(Event{Type: Synced, ResourceVersion: version})
	}
	m.inSnapshot, m.loaded = false, true
}

func (m *mirror) report(condition Condition) {
	unserved := condition.Reason == ReasonUnknownKind
	// A cold replica has nothing loaded, but the caller still does.
	if condition.State == Pending && m.loaded && !unserved {
		condition.State = Stale
	}
	if condition.State == Live && m.owesResynced {
		if m.owesResynced = false; condition.Reason == ReasonLoaded {
			condition = Condition{State: Live, Reason: ReasonResynced, Message: "took a new snapshot and sent the differences"}
		}
	}
	if condition.State != m.trouble.State || condition.Reason != m.trouble.Reason {
		if m.trouble = condition; condition.State == Live {
			m.trouble = Condition{}
		}
		m.emit(Event{Type: ConditionChanged, Condition: condition})
	}
	if unserved {
		m.loaded = false
		m.removeUnseenSince(math.MaxInt, DeletionUnserved)
	}
}
