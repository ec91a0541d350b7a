// Package ctrlsource makes a tracker or a registrar a source of controller-runtime, for a builder's
// WatchesRawSource or a controller's Watch.
//
// A source takes all of its tracker's or registrar's events, so give each controller its own. It
// turns on their RetryRefusals, and is a [source.SyncingSource]. For a probe, pass their Healthz
// method to the manager's AddReadyzCheck.
package ctrlsource

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"watchgate"
)

// A reference that failed may be accepted and fail again, which must not make a busy loop.
const failedReferenceDelay = 10 * time.Second

type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]

// Observer returns the observer that [Tracker] turns back into this request.
func Observer(request reconcile.Request) watchgate.Observer {
	return watchgate.Observer{Namespace: request.Namespace, Name: request.Name}
}

// Tracker enqueues each observer that is triggered. A reference that the gateway refuses is logged
// and retried, and enqueues its observer once it is accepted.
func Tracker(tracker *watchgate.Tracker) source.Source {
	tracker.RetryRefusals()
	return syncing{"tracker", tracker.WaitForSync, func(ctx context.Context, q queue) error {
		if err := tracker.Err(); err != nil {
			return err
		}
		go func() {
			for e := range tracker.Events(ctx) {
				key := types.NamespacedName{Namespace: e.Observer.Namespace, Name: e.Observer.Name}
				switch e.Type {
				case watchgate.Triggered:
					q.Add(reconcile.Request{NamespacedName: key})
				case watchgate.Error:
					log.FromContext(ctx).Error(e.Err, "Watchgate reference failed", "observer", key)
					q.AddAfter(reconcile.Request{NamespacedName: key}, failedReferenceDelay)
				case watchgate.ConditionChanged:
					logCondition(ctx, e.Condition, "observer", key)
				}
			}
			logFailure(ctx, tracker.Err())
		}()
		return nil
	}}
}

// Registrar passes the changes of all entries through the predicates to the handler, as
// source.Kind does for one kind. An entry that the gateway refuses is retried. Conditions and errors
// go to the context's logger.
func Registrar(registrar *watchgate.Registrar, h handler.EventHandler, predicates ...predicate.Predicate) source.Source {
	registrar.RetryRefusals()
	return syncing{"registrar", registrar.WaitForSync, func(ctx context.Context, q queue) error {
		if err := registrar.Err(); err != nil {
			return err
		}
		wanted := predicate.And(predicates...)
		go func() {
			for id, e := range registrar.Events(ctx) {
				// A query's Type always has object metadata.
				object, _ := e.Object.(client.Object)
				switch e.Type {
				case watchgate.Added:
					if created := (event.CreateEvent{Object: object}); wanted.Create(created) {
						h.Create(ctx, created, q)
					}
				case watchgate.Modified:
					if updated := (event.UpdateEvent{ObjectOld: e.Old().(client.Object), ObjectNew: object}); wanted.Update(updated) {
						h.Update(ctx, updated, q)
					}
				case watchgate.Deleted:
					unknown := e.Cause != watchgate.DeletionObserved && e.Cause != watchgate.DeletionUnselected
					if deleted := (event.DeleteEvent{Object: object, DeleteStateUnknown: unknown}); wanted.Delete(deleted) {
						h.Delete(ctx, deleted, q)
					}
				case watchgate.ConditionChanged:
					logCondition(ctx, e.Condition, "watch", id)
				case watchgate.Error:
					log.FromContext(ctx).Error(e.Err, "Watchgate watch failed", "watch", id)
				}
			}
			logFailure(ctx, registrar.Err())
		}()
		return nil
	}}
}

type syncing struct {
	name        string
	waitForSync func(context.Context) error
	source.Func
}

func (s syncing) String() string { return "Watchgate " + s.name }

// WaitForSync takes a cancellation for a shutdown, as source.Kind does.
func (s syncing) WaitForSync(ctx context.Context) error {
	if err := s.waitForSync(ctx); !errors.Is(ctx.Err(), context.Canceled) {
		return err
	}
	return nil
}

func logCondition(ctx context.Context, c watchgate.Condition, about ...any) {
	if c.State != watchgate.Live && c.Reason != watchgate.ReasonUnknownKind && c.Reason != watchgate.ReasonDraining {
		log.FromContext(ctx, about...).Error(errors.New(c.Message), "Watchgate source is not live, retrying", "state", c.State, "reason", c.Reason)
		return
	}
	log.FromContext(ctx, about...).Info("Watchgate source changed state", "state", c.State, "reason", c.Reason, "message", c.Message)
}

// logFailure passes over an end that was asked for, which has no reason.
func logFailure(ctx context.Context, err error) {
	if watchgate.ReasonOf(err) != "" {
		log.FromContext(ctx).Error(err, "Watchgate source has ended")
	}
}
