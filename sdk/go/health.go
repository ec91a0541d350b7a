package watchgate

import (
	"context"
	"errors"
	"fmt"
	"net/http"
)

var (
	errNotConnected = errors.New("not connected to the gateway yet")
	errNotSynced    = errors.New("not synced yet")
)

// Healthz returns the cause while the registrar is disconnected or has ended, or an entry is not
// synced, is refused or is stale. It is a healthz.Checker of controller-runtime, and ignores the request.
//
// Until its events are first read, as on a replica that is not the leader, a registrar stops
// loading when its buffer is full. It then counts as healthy.
func (r *Registrar) Healthz(*http.Request) error {
	return r.stream.health(func() error {
		if !r.entries.read && r.entries.backlog() >= softBacklogLimit {
			return nil
		}
		return r.entries.firstError((*entry).health)
	})
}

// WaitForSync waits until the initial objects of every entry have been taken from
// [Registrar.Events]. It does not wait for a kind that is not served. If the context ends first,
// the error also says what is missing.
func (r *Registrar) WaitForSync(ctx context.Context) error {
	return r.stream.waitUntilHealthy(ctx, func() error {
		if len(r.stream.changing) > 0 {
			return errNotSynced
		}
		return r.entries.firstError(func(e *entry) error {
			if e.syncRead || e.mirror.unhealthy.Reason == ReasonUnknownKind {
				return nil
			}
			if err := e.health(); err != nil {
				return err
			}
			return errNotSynced
		})
	})
}

// Healthz returns the cause while the tracker is disconnected or has ended, or a reference is
// refused. It is a healthz.Checker of controller-runtime, and ignores the request.
func (t *Tracker) Healthz(*http.Request) error {
	return t.stream.health(func() error {
		for observer, refused := range t.references.refused {
			for _, refusal := range refused {
				return fmt.Errorf("a reference of %s/%s: %w", observer.Namespace, observer.Name, refusal.err)
			}
		}
		return nil
	})
}

// WaitForSync waits until the tracker is connected. If the context ends first, the error also says
// why it is not.
func (t *Tracker) WaitForSync(ctx context.Context) error {
	return t.stream.waitUntilHealthy(ctx, func() error { return nil })
}

func (e *entries) firstError(check func(*entry) error) error {
	for id, entry := range e.byID {
		if err := check(entry); err != nil {
			return fmt.Errorf("watch %q: %w", id, err)
		}
	}
	return nil
}

func (e *entry) health() error {
	if err := e.mirror.unhealthy.err(); err != nil || e.mirror.loaded {
		return err
	}
	return errNotSynced
}

// err is the cause of a Pending or Stale condition, and otherwise nil.
func (c Condition) err() error {
	if c.State == Pending || c.State == Stale {
		return rejectionError(string(c.Reason), c.Message)
	}
	return nil
}

// health returns the stream's own problem, or else the result of check, which runs under the lock.
func (c *bidiStream[Request, Response]) health(check func() error) error {
	c.Lock()
	defer c.Unlock()
	if c.down != nil {
		return c.down
	}
	return check()
}

func (c *bidiStream[Request, Response]) waitUntilHealthy(ctx context.Context, check func() error) error {
	defer c.wakeOn(ctx)()
	var problem error
	if c.await(ctx, func() bool {
		if problem = c.down; problem == nil {
			problem = check()
		}
		return problem == nil || c.err != nil
	}) {
		return problem
	}
	return errors.Join(context.Cause(ctx), problem)
}
