package watchgate

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"

	pb "watchgate/watchgatev1"
)

// Registrar runs a changing set of watches on one stream, each under an id of your choice. It is
// safe for concurrent use, also from within a loop over its events.
//
// An entry waits for its kind, and after a reconnect resumes where it was. Each change waits for
// the gateway's answer, also across an outage; if its context ends first, it may still apply.
type Registrar struct {
	client  *Client
	entries *entries
	stream  *bidiStream[pb.ReplaceWatchesRequest, pb.ReplaceWatchesResponse]
	// stop ends with the registrar's context.
	stop <-chan struct{}
}

// Registrar starts a registrar with no entries, which runs until the context ends. The name labels
// it in the gateway's status and logs.
func (c *Client) Registrar(ctx context.Context, name string) *Registrar {
	c.registrars.Lock()
	defer c.registrars.Unlock()
	return c.startRegistrar(ctx, name)
}

// NewRegistrar is [Client.Registrar], but fails while this client runs another of that name.
func (c *Client) NewRegistrar(ctx context.Context, name string) (*Registrar, error) {
	c.registrars.Lock()
	defer c.registrars.Unlock()
	if slices.ContainsFunc(c.registrars.started, func(r *Registrar) bool { return r.entries.registrar == name && !r.ended() }) {
		return nil, newError(ReasonInvalidConfig, "a registrar named %q is already running", name)
	}
	return c.startRegistrar(ctx, name), nil
}

func (c *Client) startRegistrar(ctx context.Context, name string) *Registrar {
	e := &entries{registrar: name, byID: map[string]*entry{}}
	r := &Registrar{client: c, entries: e, stream: startBidiStream(ctx, c.transport, e, pb.WatchServiceClient.ReplaceWatches), stop: ctx.Done()}
	c.registrars.started = append(slices.DeleteFunc(c.registrars.started, (*Registrar).ended), r)
	return r
}

func (r *Registrar) ended() bool {
	select {
	case <-r.stop:
	case <-r.stream.ended:
	default:
		return false
	}
	return true
}

// RetryRefusals makes the registrar keep an entry that the gateway refuses, for any reason but
// [ReasonInvalidQuery], and retry it after a delay that grows from 0.5 s to 30 s. The same goes for
// its whole stream. A refusal is then a condition rather than an error, and the changes and
// deletions that were missed follow when it ends. ctrlsource turns this on.
func (r *Registrar) RetryRefusals() {
	r.stream.update(func() {
		r.stream.retrying = true
		r.entries.startRetrying(r.stream.retryLater)
	})
}

// Add starts a watch. If the id is in use, the same query changes nothing, and another query yields
// the differences between the two and then Synced. To change only the Type, remove the entry first.
func (r *Registrar) Add(ctx context.Context, id string, q Query) error {
	return r.change(ctx, pb.Mode_MODE_ADD, map[string]Query{id: q})
}

// Remove ends a watch, if there is one of that id. Its unread events are dropped, and no deletions
// are sent for its objects.
func (r *Registrar) Remove(ctx context.Context, id string) error {
	return r.change(ctx, pb.Mode_MODE_REMOVE, map[string]Query{id: {}})
}

// Replace makes these the whole set, without disturbing the entries that are unchanged. Those that
// the gateway rejects are absent, and joined in the error; the others apply.
func (r *Registrar) Replace(ctx context.Context, watches map[string]Query) error {
	return r.change(ctx, pb.Mode_MODE_REPLACE, watches)
}

// Watched returns the present entries, by id.
func (r *Registrar) Watched() map[string]Query {
	r.stream.Lock()
	defer r.stream.Unlock()
	watched := make(map[string]Query, len(r.entries.byID))
	for id, entry := range r.entries.byID {
		watched[id] = entry.mirror.query.written()
	}
	return watched
}

// IfWatching runs work if the entry exists, and returns whether it did. Add, Remove and Replace wait
// until work is done, so work must not call them, or IfWatching.
func (r *Registrar) IfWatching(id string, work func()) bool {
	r.stream.pinned.RLock()
	defer r.stream.pinned.RUnlock()
	r.stream.Lock()
	watching := r.entries.byID[id] != nil && !slices.ContainsFunc(r.stream.inFlight, func(cmd *command[pb.ReplaceWatchesRequest]) bool {
		listed := slices.ContainsFunc(cmd.request.Watches, func(w *pb.NamedWatch) bool { return w.Id == id })
		return removes(cmd.request.Mode, listed)
	})
	r.stream.Unlock()
	if watching {
		work()
	}
	return watching
}

// Events yields the events of all entries, each with its entry's id. Per id they are those of
// [Client.Events]. It ends with the context or the registrar. Each event is yielded once, so a
// later loop continues where an earlier one stopped.
func (r *Registrar) Events(ctx context.Context) iter.Seq2[string, Event] {
	return func(yield func(string, Event) bool) {
		var next entryEvent
		r.stream.drain(ctx,
			func() (found bool) { next, found = r.entries.pop(); return found },
			func() bool { return yield(next.id, next.Event) })
	}
}

// Err returns why the whole registrar has ended, or nil while it runs.
func (r *Registrar) Err() error {
	return r.stream.failure()
}

func (r *Registrar) change(ctx context.Context, mode pb.Mode, watches map[string]Query) error {
	request := &pb.ReplaceWatchesRequest{Registrar: r.entries.registrar, Mode: mode}
	ids := slices.Sorted(maps.Keys(watches))
	queries := make([]*resolved, len(ids))
	for i, id := range ids {
		if id == "" {
			return newError(ReasonInvalidQuery, "a watch needs an id")
		}
		named := &pb.NamedWatch{Id: id}
		if mode != pb.Mode_MODE_REMOVE {
			var err error
			if queries[i], err = r.client.resolveStream(watches[id]); err != nil {
				return fmt.Errorf("watch %q: %w", id, err)
			}
			named.Query = queries[i].wire
		}
		request.Watches = append(request.Watches, named)
	}
	if err := sendable(request); err != nil {
		return err
	}
	rejected, err := r.stream.request(ctx, nil, request, func(rejected rejections) { r.entries.apply(mode, ids, queries, rejected) })
	for i, id := range ids {
		if rejected[i] != nil {
			err = errors.Join(err, fmt.Errorf("watch %q: %w", id, rejected[i]))
		}
	}
	return err
}
