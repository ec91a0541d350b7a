package watchgate

import (
	"bytes"
	"cmp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/client-go/tools/cache"

	pb "watchgate/watchgatev1"
)

// mirror is a local copy of the objects delivered to the caller. After a reconnect it diffs a new
// snapshot against that copy, as DeltaFIFO.Replace does, so that the caller sees only real changes.
type mirror struct {
	query *resolved
	emit  func(Event)
	held  map[cache.ObjectName]held

	snapshots  int
	inSnapshot bool
	resync     resync
	fragments  fragments
	loaded     bool
	// unhealthy is the last condition delivered to the caller, or zero if that was healthy.
	unhealthy Condition
	// gateway is the gateway's last condition on this connection, or zero if it has sent none.
	gateway Condition
	// resyncUnreported is set after a snapshot was diffed, until the caller gets ReasonResynced.
	resyncUnreported bool
}

var resynced = Condition{State: Live, Reason: ReasonResynced, Message: "took a new snapshot and sent the differences"}

type held struct {
	latest *pb.KubeObject
	// fingerprint is the gateway's last for the object. That of latest may be from another encoding.
	fingerprint uint64
	// delivered is the latest state that decoded, if any did.
	delivered state
	// snapshot is the number of the last snapshot that had the object.
	snapshot int
}

func newMirror(query *resolved, emit func(Event)) *mirror {
	return &mirror{query: query, emit: emit, held: map[cache.ObjectName]held{}}
}

// fingerprints returns the held of the next request.
func (m *mirror) fingerprints() []uint64 {
	return m.resync.held(func(yield func(uint64) bool) {
		for _, object := range m.held {
			if !yield(object.fingerprint) {
				return
			}
		}
	})
}

func (m *mirror) apply(event *pb.Event) {
	m.resync.observe(event)
	switch event := event.GetEvent().(type) {
	case *pb.Event_Snapshot:
		m.snapshots++
		m.inSnapshot, m.fragments = true, fragments{}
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
			m.gateway = condition
			// Live is held back during a snapshot, whose deletions are only known at Synced.
			if condition.State != Live || !m.inSnapshot {
				m.report(condition)
			}
		}
	case *pb.Event_Fragment:
		m.fragments.add(event.Fragment)
	}
}

// disconnect notes that the connection is gone, and the next will resume from the last cursor.
func (m *mirror) disconnect(f *failure) {
	m.inSnapshot, m.gateway, m.fragments = false, Condition{}, fragments{}
	m.report(Condition{State: Pending, Reason: f.reason, Message: f.message})
}

// expect changes the query. The next snapshot counts as the initial one, and ends with Synced.
func (m *mirror) expect(query *resolved) {
	m.query, m.loaded, m.inSnapshot, m.gateway = query, false, false, Condition{}
}

func (m *mirror) put(raw *pb.KubeObject) {
	name := nameOf(raw)
	old := m.held[name]
	if old.latest != nil && old.latest.GetUid() != raw.GetUid() {
		cause := DeletionInferred
		if !m.loaded {
			// The old object may be from an earlier query for another kind, and still exist.
			cause = DeletionMissing
		}
		m.remove(old.latest, cause)
		old = held{}
	}
	now := held{latest: raw, fingerprint: raw.GetFingerprint(), delivered: old.delivered, snapshot: m.snapshots}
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

// same compares two states of an object. With a View or Fields, the gateway sends no event when only
// the resourceVersion changes, so a snapshot must not yield one either.
func (m *mirror) same(a, b *pb.KubeObject) bool {
	if isProtobuf(a) != isProtobuf(b) {
		// Not every gateway has protobuf. Versions cannot decide, as a restored cluster reuses them.
		first, firstErr := m.query.decoder.decode(a)
		second, secondErr := m.query.decoder.decode(b)
		return firstErr == nil && secondErr == nil && equality.Semantic.DeepEqual(first, second)
	}
	if isProtobuf(a) {
		return bytes.Equal(a.GetProtobuf(), b.GetProtobuf())
	}
	if !m.inSnapshot || m.query.View == ViewPartialObjectMetadata || m.query.View == 0 && len(m.query.Fields) == 0 {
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

func (m *mirror) removeIf(isGone func(held) bool, cause DeletionCause) {
	var gone []*pb.KubeObject
	for _, object := range m.held {
		if isGone(object) {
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
	if kept := m.resync.takeKept(); m.inSnapshot {
		m.removeIf(func(object held) bool { return object.snapshot < m.snapshots && !kept[object.fingerprint] }, DeletionMissing)
	}
	m.resyncUnreported = m.resyncUnreported || m.inSnapshot && m.loaded
	if m.gateway.LeavesOutNamespaces() {
		m.report(m.gateway)
	} else if cmp.Or(m.gateway.State, Live) == Live && (m.resyncUnreported || m.unhealthy.State != "") {
		m.report(Condition{State: Live, Reason: ReasonLoaded, Message: "following the cluster"})
	}
	if !m.loaded {
		m.emit(Event{Type: Synced, ResourceVersion: version})
	}
	m.inSnapshot, m.loaded = false, true
}

func (m *mirror) report(condition Condition) {
	if condition.LeavesOutNamespaces() && m.resyncUnreported {
		m.report(resynced)
	}
	unserved := condition.Reason == ReasonUnknownKind
	// A replica that has not loaded the kind says Pending, but the caller has data: it is Stale.
	if condition.State == Pending && m.loaded && !unserved {
		condition.State = Stale
	}
	if condition.State == Live && m.resyncUnreported {
		if m.resyncUnreported = false; condition.Reason == ReasonLoaded {
			condition = resynced
		}
	}
	if !condition.repeats(m.unhealthy) {
		if m.unhealthy = condition; condition.healthy() {
			m.unhealthy = Condition{}
		}
		m.emit(Event{Type: ConditionChanged, Condition: condition})
	}
	if unserved {
		m.loaded = false
		m.removeIf(func(held) bool { return true }, DeletionUnserved)
	}
}
