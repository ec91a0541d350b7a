package watchgate

import (
	"context"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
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
	inventory  inventory
	resync     resync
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

// verify finds the version to continue from after a disconnect. It asks by cursor, because the
// replica may lack the history, and a cluster that was restored from a backup reuses resourceVersions.
func (r *retryWatcher) verify(call *call) error {
	ctx, cancel := context.WithCancel(call.ctx)
	defer cancel()
	held := r.resync.held(r.inventory.fingerprints())
	call.dropHeld = r.resync.dropHeld
	stream, err := call.stub.Watch(ctx, &pb.WatchRequest{Query: r.query.wire, Cursor: r.cursor, Held: held})
	if err != nil {
		return err
	}
	call.opened(stream)
	var added []*pb.KubeObject
	var pieces fragments
	inSnapshot, hasChanges := false, false
	for {
		response, err := receive(call, stream)
		if err != nil {
			return err
		}
		for _, event := range response.Events {
			r.resync.observe(event)
			switch event := event.GetEvent().(type) {
			case *pb.Event_Snapshot:
				if len(held) == 0 {
					return r.expired()
				}
				inSnapshot, added, pieces = true, nil, fragments{}
			case *pb.Event_Fragment:
				if inSnapshot {
					pieces.add(event.Fragment)
				}
			case *pb.Event_Added:
				if hasChanges = true; inSnapshot {
					added = append(added, pieces.join(event.Added))
				}
			case *pb.Event_Modified, *pb.Event_Deleted:
				hasChanges = true
			case *pb.Event_Synced:
				version := event.Synced.GetResourceVersion()
				isOlder := compareVersions(version, r.version) < 0
				if inSnapshot && (isOlder || !r.sendDifferences(added)) {
					return r.expired()
				}
				// The changes of a replay come again, in the watch from r.version.
				if !isOlder && (inSnapshot || !hasChanges) {
					r.advance(version, response.Cursor)
				}
				r.unverified = false
				call.watchdog.Reset(openTimeout)
				return nil
			}
		}
	}
}

// sendDifferences sends what a snapshot changes, in an order that lets the caller resume after any
// event. It sends nothing and returns false if a deleted object's last state is not known.
func (r *retryWatcher) sendDifferences(added []*pb.KubeObject) bool {
	gone, changed := r.inventory.diff(added, r.resync.takeKept())
	deleted := make([]runtime.Object, len(gone))
	for i, name := range gone {
		if deleted[i] = r.inventory.lastState(r.ctx, name, r.query.decoder); deleted[i] == nil {
			return false
		}
	}
	for i, object := range deleted {
		delete(r.inventory, gone[i])
		object.(metav1.Object).SetResourceVersion(r.version)
		r.send(watch.Event{Type: watch.Deleted, Object: object})
	}
	for _, raw := range changed {
		kind := watch.Added
		if _, isHeld := r.inventory[nameOf(raw)]; isHeld {
			kind = watch.Modified
		}
		r.sendChange(kind, raw)
	}
	return true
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
	for {
		response, err := receive(call, stream)
		if err != nil {
			return err
		}
		for _, event := range response.Events {
			switch event := event.GetEvent().(type) {
			case *pb.Event_Fragment:
				pieces.add(event.Fragment)
			case *pb.Event_Added:
				r.sendChange(watch.Added, pieces.join(event.Added))
			case *pb.Event_Modified:
				r.sendChange(watch.Modified, pieces.join(event.Modified))
			case *pb.Event_Deleted:
				r.sendChange(watch.Deleted, pieces.join(event.Deleted.GetObject()))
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
		r.advance(response.ResourceVersion, response.Cursor)
	}
}

// advance moves past a response. Its version is empty where resuming from it could miss a change.
func (r *retryWatcher) advance(version, cursor string) {
	r.cursor = cursor
	if version == "" || version == r.version {
		return
	}
	r.seen.raise(version)
	if r.version = version; r.bookmarks {
		r.send(r.query.decoder.bookmark(version, false))
	}
}

func (r *retryWatcher) sendChange(kind watch.EventType, raw *pb.KubeObject) {
	r.version = raw.GetResourceVersion()
	r.seen.raise(r.version)
	r.sendObject(kind, raw)
}

func (r *retryWatcher) sendObject(kind watch.EventType, raw *pb.KubeObject) {
	if r.ctx.Err() != nil {
		return
	}
	r.inventory.record(kind, raw)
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
