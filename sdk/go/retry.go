package watchgate

import (
	"math/rand/v2"
	"time"
)

const (
	initialDelay = 50 * time.Millisecond
	maxDelay     = 5 * time.Second
	// An attempt that lasted this long resets the backoff.
	stableAfter = 2 * time.Second
)

// retry decides whether and when to try again.
type retry struct {
	ceiling time.Duration
	// reloaded is set after an UNAUTHENTICATED error, which is retried once with reloaded credentials.
	reloaded bool
}

// after returns the delay before the next attempt, or false to give up. worked says whether the
// failed attempt got any response.
func (r *retry) after(f *failure, lasted time.Duration, worked bool) (time.Duration, bool) {
	r.reloaded = r.reloaded && !worked
	if f.reason == ReasonUnauthenticated && !r.reloaded {
		r.reloaded = true
	} else if !f.retryable {
		return 0, false
	}
	if lasted >= stableAfter {
		r.ceiling = 0
	}
	r.ceiling = min(max(2*r.ceiling, initialDelay), maxDelay)
	return f.retryAfter + r.ceiling/2 + rand.N(r.ceiling/2), true
}
