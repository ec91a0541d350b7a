package watchgate

import (
	"cmp"
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	pb "watchgate/watchgatev1"
)

// relay passes on the changes after a version.
type relay struct {
	*watcher
	query     *resolved
	version   string
	bookmarks bool
	trouble   Reason
	cursor    string
	// unverified is set from the loss of a connection until the cursor is known to hold.
	unverified bool
}

func (r *relay) run(t *transport, timeoutSeconds *int64) {
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	if timeoutSeconds != nil && *timeoutSeconds > 0 {
		defer time.AfterFunc(time.Duration(*timeoutSeconds)*time.Second, cancel).Stop()
	}
	err := t.persist(ctx, r.follow, func(f *failure) bool {
		r.report(Condition{State: Stale, Reason: f.reason, Message: f.message})
		r.unverified = r.cursor != ""
		return true
	})
	if f, ok := errors.AsType[*failure](err); ok {
		r.fail(f)
	} else if r.unverified {
		// After a clean end, the next watch would trust the version.
		r.fail(r.expired())
	}
}

func (r *relay) expired() error {
	return newError(ReasonExpired, "the changes after version %s may not all be known: list again", r.version)
}

// verify asks whether the cluster still has the past that was passed on. A cluster that was restored
// during an outage reuses versions, which only a cursor reveals.
func (r *relay) verify(call *call) error {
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
				call.watchdog.Reset(openLimit)
				return nil
			}
		}
	}
}

func (r *relay) follow(call *call) error {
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
	troubled := false
	change := func(kind watch.EventType, raw *pb.KubeObject) {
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
					troubled = condition.State != Live
					r.report(condition)
				}
			case *pb.Event_Synced:
				if !troubled {
					r.report(Condition{State: Live, Reason: ReasonLoaded})
				}
			}
		}
		if r.bookmarks && response.ResourceVersion != "" && response.ResourceVersion != r.version {
			r.send(r.query.decoder.bookmark(response.ResourceVersion, false))
		}
		r.version, r.cursor = cmp.Or(response.ResourceVersion, r.version), response.Cursor
	}
}

func (r *relay) sendObject(kind watch.EventType, raw *pb.KubeObject) {
	if r.ctx.Err() != nil {
		return
	}
	if object, err := r.query.decoder.decode(raw); err != nil {
		r.fail(err)
	} else {
		r.send(watch.Event{Type: kind, Object: object})
	}
}

// report logs a condition unless it repeats the last.
func (r *relay) report(condition Condition) {
	trouble := condition.Reason
	if condition.State == Live {
		trouble = ""
	}
	if trouble != r.trouble {
		r.trouble = trouble
		logCondition(r.ctx, r.query, condition)
	}
}
