package watchgate

import (
	"math/rand/v2"
	"time"
)

const (
	firstDelay   = 50 * time.Millisecond
	longestDelay = 5 * time.Second
	// An attempt that lasted this long ends a run of failures.
	stableAfter = 2 * time.Second
)

// retry decides whether and when to try again.
type retry struct {
	ceiling time.Duration
	// reloaded is set once fresh credentials have had their one chance.
	reloaded bool
}

// after returns the delay after a failed attempt, which worked if it got any response.
func (r *retry) after(f *failure, lasted time.Duration, worked bool) (time.Duration, bool) {
	r.reloaded = r.reloaded && !worked
	if f.reason == ReasonUnauthenticated && !r.reloaded {
		r.reloaded = true
	} else if !f.passing {
		return 0, false
	}
	if lasted >= stableAfter {
		r.ceiling = 0
	}
	r.ceiling = min(max(2*r.ceiling, firstDelay), longestDelay)
	return f.retryAfter + r.ceiling/2 + rand.N(r.ceiling/2), true
}
