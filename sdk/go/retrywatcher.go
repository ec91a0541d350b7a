package watchgate

import (
	"cmp"
	"context"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	"watchgate/internal/health"
	pb "watchgate/watchgatev1"
)

// retryWatcher watches from a resourceVersion and resumes after a disconnect, like client-go's
// RetryWatcher.
type retryWatcher struct {
	*watcher
	query     *resolved
	version   string
	seen      *highWaterMark
	bookmarks bool
	// unhealthy is the last condition, or zero if that was healthy.
	unhealthy Condition
	cursor    string
	// unverified is set after a disconnect, until verify has checked the cursor.
	unverified bool
}

func (r *retryWatcher) run(t *transport, timeoutSeconds *int64) {
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	if timeoutSeconds != nil && *timeoutSeconds > 0 {
		defer time.AfterFunc(time.Duration(*timeoutSeconds)*time.Second, cancel).Stop()
	}
	err := t.withRetry(ctx, r.follow, func(f *failure) bool {
		r.report(Condition{State: Stale, Reason: f.reason, Message: f.message})
		r.unverified = r.cursor != ""
		return true
	})
	if f, ok := ownFailure(err); ok {
		health.Report(r.ctx, f)
		r.fail(f)
	} else if r.unverified {
		// Closing without an error would let the reflector resume from an unchecked version.
		r.fail(r.expired())
	}
}

func (r *retryWatcher) expired() error {
	return newError(ReasonExpired, "the changes after version %s may not all be known: list again", r.version)
}

// verify checks that etcd was not restored from a backup during the disconnect. A restored cluster
// reuses resourceVersions, so it asks by cursor: a snapshot in reply means that the history differs.
func (r *retryWatcher) verify(call *call) error {
	ctx, cancel := context.WithCancel(call.ctx)
	defer cancel()
	stream, err := call.stub.Watch(ctx, &pb.WatchRequest{Query: r.query.wire, Cursor: r.cursor})
	if err != nil {
		return err
	}
	call.opened(stream)
	for {
		response, err := receive(call, stream)
		if err != nil {
			return err
		}
		for _, event := range response.Events {
			switch event.GetEvent().(type) {
			case *pb.Event_Snapshot:
				return r.expired()
			case *pb.Event_Synced:
				r.unverified = false
				call.watchdog.Reset(openTimeout)
				return nil
			}
		}
	}
}

func (r *retryWatcher) follow(call *call) error {
	if r.unverified {
		if err := r.verify(call); err != nil {
			return err
		}
	}
	stream, err := call.stub.Watch(call.ctx, &pb.WatchRequest{Query: r.query.wire, ResourceVersion: r.version})
	if err != nil {
		return err
	}
	call.opened(stream)
	var pieces fragments
	unhealthy := false
	change := func(kind watch.EventType, raw *pb.KubeObject) {
		r.seen.raise(raw.GetResourceVersion())
		r.sendObject(kind, pieces.join(raw))
		r.version = raw.GetResourceVersion()
	}
	for {
		response, err := receive(call, stream)
		if err != nil {
			return err
		}
		for _, event := range response.Events {
			switch event := event.GetEvent().(type) {
			case *pb.Event_Fragment:
				pieces = append(pieces, event.Fragment.GetJson()...)
			case *pb.Event_Added:
				change(watch.Added, event.Added)
			case *pb.Event_Modified:
				change(watch.Modified, event.Modified)
			case *pb.Event_Deleted:
				change(watch.Deleted, event.Deleted.GetObject())
			case *pb.Event_Condition:
				if condition, known := conditionOf(event.Condition); known {
					unhealthy = !condition.healthy()
					r.report(condition)
				}
			case *pb.Event_Synced:
				if !unhealthy {
					r.report(Condition{State: Live, Reason: ReasonLoaded})
				}
			}
		}
		r.seen.raise(response.ResourceVersion)
		if r.bookmarks && response.ResourceVersion != "" && response.ResourceVersion != r.version {
			r.send(r.query.decoder.bookmark(response.ResourceVersion, false))
		}
		r.version, r.cursor = cmp.Or(response.ResourceVersion, r.version), response.Cursor
	}
}

func (r *retryWatcher) sendObject(kind watch.EventType, raw *pb.KubeObject) {
	if r.ctx.Err() != nil {
		return
	}
	object, err := r.query.decoder.decode(raw)
	if isBadObject(err) && kind == watch.Deleted {
		// The informer may hold an earlier state, which must go.
		object, err = r.query.decoder.decodeMetadata(raw)
	}
	switch {
	case err == nil:
		r.send(watch.Event{Type: kind, Object: object})
	case isBadObject(err):
		reportBadObject(r.ctx, err)
	default:
		r.fail(err)
	}
}

// report logs a condition unless it repeats the last.
func (r *retryWatcher) report(condition Condition) {
	health.Report(r.ctx, condition.err())
	unhealthy := condition
	if condition.healthy() {
		unhealthy = Condition{}
	}
	if !unhealthy.repeats(r.unhealthy) {
		r.unhealthy = unhealthy
		logCondition(r.ctx, r.query, condition)
	}
}
