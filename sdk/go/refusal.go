package watchgate

import (
	"cmp"
	"math/rand/v2"
	"time"

	pb "watchgate/watchgatev1"
)

const (
	initialRefusalDelay = 500 * time.Millisecond
	maxRefusalDelay     = 30 * time.Second
)

// isRefusal reports whether the same request may succeed later, as when a permission is restored.
func isRefusal(err error) bool {
	return ReasonOf(err) != ReasonInvalidQuery
}

// refusal is the backoff of an entry, a reference or a whole stream that the gateway refused.
type refusal struct {
	err   error
	delay time.Duration
	// timer is set while a retry is scheduled.
	timer *time.Timer
}

func (r *refusal) nextDelay() time.Duration {
	r.delay = min(max(2*r.delay, initialRefusalDelay), maxRefusalDelay)
	return r.delay - rand.N(r.delay/5)
}

// scheduler is [bidiStream.retryLater]. A handler has one only if it is to retry refusals.
type scheduler[Request any] func(r *refusal, subject any, resend func() *command[Request])

// retryLater sends the command that resend returns, if any, after the refusal's next delay. It is
// called under the lock, and so is resend.
func (c *bidiStream[Request, Response]) retryLater(r *refusal, subject any, resend func() *command[Request]) {
	if r.timer != nil {
		return
	}
	r.timer = time.AfterFunc(r.nextDelay(), func() {
		c.update(func() {
			if c.err != nil {
				return
			}
			// The handler does not know yet of a change that has no Ack, and a retry could undo it.
			if c.changing[subject] > 0 {
				r.timer.Reset(initialDelay)
				return
			}
			r.timer = nil
			if cmd := resend(); cmd != nil {
				c.inFlight = append(c.inFlight, cmd)
			}
		})
	})
}

func (r *references) retries(err error) bool {
	return r.retryLater != nil && isRefusal(err)
}

// fail handles a reference that the gateway does not have: it ends it, or retries it.
func (r *references) fail(observer Observer, key string, err error) {
	query := r.find(observer, key).query
	if query == nil || !r.retries(err) {
		r.end(TrackEvent{Type: Error, Observer: observer, Err: err}, key)
		return
	}
	if r.refused[observer] == nil {
		r.refused[observer] = map[string]*refusal{}
	}
	backoff := cmp.Or(r.refused[observer][key], &refusal{})
	if reason := ReasonOf(err); reason != ReasonOf(backoff.err) {
		r.unread.push(TrackEvent{Type: ConditionChanged, Observer: observer, Condition: Condition{Pending, reason, err.Error()}}, query)
	}
	r.refused[observer][key], backoff.err = backoff, err
	r.retryLater(backoff, observer, func() *command[pb.TrackRequest] {
		if r.refused[observer][key] != backoff {
			return nil
		}
		ref, lease := r.find(observer, key), time.Duration(0)
		if !ref.expires.IsZero() {
			if lease = time.Until(ref.expires); lease <= 0 {
				r.end(TrackEvent{Type: Expired, Observer: observer}, key)
				return nil
			}
		}
		return r.resend(change{observer, pb.Mode_MODE_ADD, []*resolved{ref.query}, lease})
	})
}

// accepted ends the refusals of references that the gateway has sent news of. An Ack is no such
// proof, as a refusal can follow it.
func (r *references) accepted(observer Observer, wires ...*pb.Query) {
	if r.refused[observer] == nil {
		return
	}
	for _, wire := range wires {
		if key := keyOf(wire); r.refused[observer][key] != nil {
			delete(r.refused[observer], key)
			live := Condition{Live, ReasonLoaded, "the gateway has accepted the reference"}
			r.unread.push(TrackEvent{Type: ConditionChanged, Observer: observer, Condition: live}, r.find(observer, key).query)
		}
	}
	r.prune(observer)
}
