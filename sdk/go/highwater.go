package watchgate

import (
	"context"
	"strings"
	"sync"
	"time"

	pb "watchgate/watchgatev1"
)

// A gateway notices within 30 s that it has lost the apiserver. One that stays live and behind for
// longer follows a cluster that was restored.
const restoreTimeout = 40 * time.Second

// highWaterMark is the highest resourceVersion that a ListerWatcher has delivered.
//
// When a replica lacks a reflector's version, the reflector lists without one, which in Kubernetes
// is a consistent read. From a stale replica's cache, that would take the informer back in time.
type highWaterMark struct {
	mu      sync.Mutex
	version string
	// behindSince is when the lists began to be both live and older than version, if they are.
	behindSince time.Time
}

func (h *highWaterMark) raise(version string) {
	// An aggregated server's versions need not be numbers, and then have no order.
	if strings.Trim(version, "0123456789") == "" {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.version = newer(h.version, version)
	}
}

// list lists at a version, or for "" at the mark.
func (h *highWaterMark) list(ctx context.Context, read reader, query *pb.Query, version string) (listing, error) {
	request := &pb.ListRequest{Query: query, MinResourceVersion: version}
	h.mu.Lock()
	if version == "" {
		request.MinResourceVersion = h.version
	}
	h.mu.Unlock()
	found, err := read(ctx, request)
	if version == "" && ReasonOf(err) == ReasonNotCaughtUp {
		older, olderErr := read(ctx, &pb.ListRequest{Query: query})
		if h.restored(olderErr == nil && !older.stale, time.Now()) {
			found, err = older, nil
		}
	}
	if err == nil {
		h.restored(false, time.Now())
		h.raise(found.version)
	}
	return found, err
}

// restored records whether a list was live but behind. If that has lasted, it drops the mark.
func (h *highWaterMark) restored(liveButBehind bool, now time.Time) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case !liveButBehind:
		h.behindSince = time.Time{}
	case h.behindSince.IsZero():
		h.behindSince = now
	case now.Sub(h.behindSince) >= restoreTimeout:
		h.version = ""
		return true
	}
	return false
}
