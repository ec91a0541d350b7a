package watchgate

import (
	"iter"

	pb "watchgate/watchgatev1"
)

// At 8 bytes each, these leave room for a query in a request of 4 MiB.
const maxHeld = 500_000

// resync tells a new stream what the client holds, so that its snapshot brings only the other objects.
type resync struct {
	state heldState
	// kept is the fingerprints that the current snapshot has kept so far.
	kept map[uint64]bool
}

type heldState int

const (
	// No request with fingerprints awaits its first event.
	heldIdle heldState = iota
	heldSent
	// A request with fingerprints was over a limit, and no event has come since.
	heldRefused
)

// held returns the fingerprints for the next request. Objects that it leaves out are sent again.
func (r *resync) held(fingerprints iter.Seq[uint64]) (held []uint64) {
	if r.state == heldRefused {
		return nil
	}
	r.state = heldIdle
	for fingerprint := range fingerprints {
		// An older gateway sends none.
		if fingerprint != 0 && len(held) < maxHeld {
			held, r.state = append(held, fingerprint), heldSent
		}
	}
	return held
}

// dropHeld handles a call that was over a limit. If its fingerprints may be why, it returns true and
// leaves them out of the next request.
func (r *resync) dropHeld() bool {
	wasSent := r.state == heldSent
	if wasSent {
		r.state = heldRefused
	}
	return wasSent
}

// observe takes each event of the stream.
func (r *resync) observe(event *pb.Event) {
	r.state = heldIdle
	switch event := event.GetEvent().(type) {
	case *pb.Event_Snapshot:
		r.kept = map[uint64]bool{}
	case *pb.Event_Kept:
		if r.kept != nil {
			for _, fingerprint := range event.Kept.GetFingerprints() {
				r.kept[fingerprint] = true
			}
		}
	}
}

// takeKept ends a snapshot, and returns the fingerprints that it kept.
func (r *resync) takeKept() (kept map[uint64]bool) {
	kept, r.kept = r.kept, nil
	return kept
}
