package watchgate

import (
	"maps"
	"slices"

	pb "watchgate/watchgatev1"
)

// entries is a registrar's stream handler: its acknowledged entries, and their unread events.
type entries struct {
	registrar string
	byID      map[string]*entry
	unread    []entryEvent
	// read is set once an event has been taken.
	read       bool
	retryLater scheduler[pb.ReplaceWatchesRequest]
}

type entry struct {
	cursor string
	mirror *mirror
	// syncRead is set once the Synced event has been taken.
	syncRead bool
	backoff  refusal
}

type entryEvent struct {
	id string
	Event
	// failed is the entry that this Error event ended, if it did.
	failed *entry
}

// removes reports whether a request removes an entry that it does or does not list.
func removes(mode pb.Mode, listed bool) bool {
	return listed && mode == pb.Mode_MODE_REMOVE || !listed && mode == pb.Mode_MODE_REPLACE
}

// apply records an acknowledged request, whose ids are sorted. It deletes from rejected what it will retry.
func (e *entries) apply(mode pb.Mode, ids []string, queries []*resolved, rejected rejections) {
	for i, id := range ids {
		refusal := rejected[i]
		if mode != pb.Mode_MODE_REMOVE && e.retries(refusal) {
			delete(rejected, i)
		}
		switch old, query := e.byID[id], queries[i]; {
		case rejected[i] != nil || mode == pb.Mode_MODE_REMOVE:
		case old == nil:
			e.byID[id] = &entry{mirror: newMirror(query, func(event Event) { e.push(id, event) })}
		case old.mirror.query.key != query.key:
			old.cursor, old.syncRead = "", false
			old.mirror.expect(query)
		}
		if refusal != nil && rejected[i] == nil {
			e.fail(id, refusal)
		}
	}
	if mode == pb.Mode_MODE_ADD && len(rejected) == 0 {
		return
	}
	leaves := func(id string) bool {
		i, listed := slices.BinarySearch(ids, id)
		return listed && rejected[i] != nil || removes(mode, listed)
	}
	maps.DeleteFunc(e.byID, func(id string, _ *entry) bool { return leaves(id) })
	e.unread = slices.DeleteFunc(e.unread, func(event entryEvent) bool { return leaves(event.id) })
}

func (e *entries) restore() []*command[pb.ReplaceWatchesRequest] {
	var commands []*command[pb.ReplaceWatchesRequest]
	for id := range e.byID {
		commands = append(commands, e.resend(id))
	}
	return commands
}

// resend returns the command that resumes an entry. The gateway leaves one that is running undisturbed.
func (e *entries) resend(id string) *command[pb.ReplaceWatchesRequest] {
	entry := e.byID[id]
	return &command[pb.ReplaceWatchesRequest]{
		request: &pb.ReplaceWatchesRequest{
			Registrar: e.registrar,
			Mode:      pb.Mode_MODE_ADD,
			Watches:   []*pb.NamedWatch{{Id: id, Query: entry.mirror.query.wire, Cursor: entry.cursor, Held: entry.mirror.fingerprints()}},
		},
		apply: func(rejected rejections) {
			if rejected[0] != nil && e.byID[id] != nil {
				e.fail(id, rejected[0])
			}
		},
	}
}

func (e *entries) receive(response *pb.ReplaceWatchesResponse, acknowledge func(*pb.Ack)) {
	if ack := response.GetAck(); ack != nil {
		acknowledge(ack)
	}
	batch := response.GetBatch()
	entry := e.byID[batch.GetId()]
	if entry == nil {
		return
	}
	for i, event := range batch.Events {
		if condition := event.GetCondition(); condition.GetState() == pb.State_STATE_FAILED {
			if i > 0 {
				// Resuming would replay the events that were just applied.
				entry.cursor = ""
			}
			e.fail(batch.Id, rejectionError(condition.Reason, condition.Message))
			return
		}
		if event.GetSynced() != nil {
			entry.backoff.delay = 0
		}
		entry.mirror.apply(event)
	}
	entry.cursor = batch.Cursor
}

func (e *entries) dropHeld() (dropped bool) {
	for _, entry := range e.byID {
		dropped = entry.mirror.resync.dropHeld() || dropped
	}
	return dropped
}

func (e *entries) disconnected(f *failure) {
	for _, entry := range e.byID {
		entry.mirror.disconnect(f)
	}
}

func (e *entries) failed(f *failure) {
	for id := range e.byID {
		e.end(id, f)
	}
}

func (e *entries) backlog() int { return len(e.unread) }

func (e *entries) retries(err error) bool {
	return err != nil && e.retryLater != nil && isRefusal(err)
}

// startRetrying also takes back the refusals that nobody has read yet.
func (e *entries) startRetrying(retryLater scheduler[pb.ReplaceWatchesRequest]) {
	e.retryLater = retryLater
	unread := e.unread
	e.unread = nil
	for _, event := range unread {
		if event.failed != nil && e.retries(event.Err) && e.byID[event.id] == nil {
			e.byID[event.id] = event.failed
			e.fail(event.id, event.Err)
		} else {
			e.unread = append(e.unread, event)
		}
	}
}

// fail handles an entry that the gateway does not have. One that is retried keeps its mirror, so
// that it yields exactly what it missed.
func (e *entries) fail(id string, err error) {
	entry := e.byID[id]
	if !e.retries(err) {
		e.end(id, err)
		e.unread[len(e.unread)-1].failed = entry
		return
	}
	entry.mirror.disconnect(asFailure(err))
	e.retryLater(&entry.backoff, nil, func() *command[pb.ReplaceWatchesRequest] {
		if e.byID[id] != entry {
			return nil
		}
		return e.resend(id)
	})
}

func (e *entries) end(id string, err error) {
	delete(e.byID, id)
	e.push(id, Event{Type: Error, Err: err})
}

func (e *entries) push(id string, event Event) {
	e.unread = append(e.unread, entryEvent{id: id, Event: event})
}

func (e *entries) pop() (entryEvent, bool) {
	if len(e.unread) == 0 {
		return entryEvent{}, false
	}
	next := e.unread[0]
	e.unread[0] = entryEvent{}
	e.unread, e.read = e.unread[1:], true
	if entry := e.byID[next.id]; entry != nil && next.Type == Synced {
		entry.syncRead = true
	}
	return next, true
}
