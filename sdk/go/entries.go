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
}

type entry struct {
	cursor string
	mirror *mirror
}

type entryEvent struct {
	id string
	Event
}

// apply records an acknowledged request, whose ids are sorted.
func (e *entries) apply(mode pb.Mode, ids []string, queries []*resolved, rejected rejections) {
	for i, id := range ids {
		switch old, query := e.byID[id], queries[i]; {
		case rejected[i] != nil || mode == pb.Mode_MODE_REMOVE:
		case old == nil:
			e.byID[id] = &entry{mirror: newMirror(query, func(event Event) { e.push(id, event) })}
		case old.mirror.query.key != query.key:
			old.cursor = ""
			old.mirror.expect(query)
		}
	}
	if mode == pb.Mode_MODE_ADD && len(rejected) == 0 {
		return
	}
	leaves := func(id string) bool {
		if i, listed := slices.BinarySearch(ids, id); listed {
			return rejected[i] != nil || mode == pb.Mode_MODE_REMOVE
		}
		return mode == pb.Mode_MODE_REPLACE
	}
	maps.DeleteFunc(e.byID, func(id string, _ *entry) bool { return leaves(id) })
	e.unread = slices.DeleteFunc(e.unread, func(event entryEvent) bool { return leaves(event.id) })
}

func (e *entries) restore() []*command[pb.ReplaceWatchesRequest] {
	var commands []*command[pb.ReplaceWatchesRequest]
	for id, entry := range e.byID {
		commands = append(commands, &command[pb.ReplaceWatchesRequest]{
			request: &pb.ReplaceWatchesRequest{
				Registrar: e.registrar,
				Mode:      pb.Mode_MODE_ADD,
				Watches:   []*pb.NamedWatch{{Id: id, Query: entry.mirror.query.wire, Cursor: entry.cursor}},
			},
			apply: func(rejected rejections) {
				if rejected[0] != nil {
					e.fail(id, rejected[0])
				}
			},
		})
	}
	return commands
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
	for _, event := range batch.Events {
		if condition := event.GetCondition(); condition.GetState() == pb.State_STATE_FAILED {
			e.fail(batch.Id, rejectionError(condition.Reason, condition.Message))
			return
		}
		entry.mirror.apply(event)
	}
	entry.cursor = batch.Cursor
}

func (e *entries) disconnected(f *failure) {
	for _, entry := range e.byID {
		entry.mirror.disconnect(f)
	}
}

func (e *entries) failed(f *failure) {
	for id := range e.byID {
		e.fail(id, f)
	}
}

func (e *entries) backlog() int { return len(e.unread) }

func (e *entries) fail(id string, err error) {
	delete(e.byID, id)
	e.push(id, Event{Type: Error, Err: err})
}

func (e *entries) push(id string, event Event) {
	e.unread = append(e.unread, entryEvent{id, event})
}

func (e *entries) pop() (entryEvent, bool) {
	if len(e.unread) == 0 {
		return entryEvent{}, false
	}
	next := e.unread[0]
	e.unread[0] = entryEvent{}
	e.unread = e.unread[1:]
	return next, true
}
