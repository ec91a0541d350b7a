package fake

import (
	"context"
	"errors"
	"maps"
	"strconv"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"watchgate"
	pb "watchgate/watchgatev1"
)

const invalidQuery = string(watchgate.ReasonInvalidQuery)

// service ignores the errors of Send, as they also end the stream's context.
type service struct {
	pb.UnimplementedWatchServiceServer
	store *store
}

func invalid(err error) error {
	s, _ := status.New(codes.InvalidArgument, err.Error()).WithDetails(&errdetails.ErrorInfo{Domain: "watchgate", Reason: invalidQuery})
	return s.Err()
}

func (s service) Get(_ context.Context, request *pb.GetRequest) (*pb.GetResponse, error) {
	selection, err := newSelection(request.Query, "")
	if err != nil {
		return nil, invalid(err)
	}
	log, _ := s.store.read()
	found, etag := selection.list(log)
	if request.Query.Name == "" || len(found) > 1 {
		return nil, invalid(errors.New("a Get needs the name and namespace of one object"))
	}
	return &pb.GetResponse{Object: append(found, nil)[0], Etag: etag}, nil
}

func (s service) List(request *pb.ListRequest, stream pb.WatchService_ListServer) error {
	selection, err := newSelection(request.Query, "")
	if err != nil {
		return invalid(err)
	}
	log, _ := s.store.read()
	events, etag := selection.snapshot(log)
	return stream.Send(&pb.ListResponse{Events: events, Etag: etag})
}

func (s service) Watch(request *pb.WatchRequest, stream pb.WatchService_WatchServer) error {
	selection, err := newSelection(request.Query, "")
	if err != nil {
		return invalid(err)
	}
	send := func(events ...*pb.Event) { _ = stream.Send(&pb.WatchResponse{Events: events}) }
	log, _ := s.store.read()
	from := len(log)
	if version, _ := strconv.Atoi(request.ResourceVersion); version > 0 {
		from = min(version-1, from)
		send(synced(from))
	} else {
		events, _ := selection.snapshot(log)
		send(events...)
	}
	return follow[struct{}](stream.Context(), s.store, from, nil, nil, func(c change) {
		if event, _ := selection.event(c); event != nil {
			send(event)
		}
	}, func() { send() })
}

// update applies a request, which lists these ids and queries, to a set. It returns the new ids.
func update(set map[string]selection, mode pb.Mode, ids []string, parse func(int) (selection, error)) (ack *pb.Ack, added []string) {
	ack, before := &pb.Ack{}, maps.Clone(set)
	if mode == pb.Mode_MODE_REPLACE {
		clear(set)
	}
	for i, id := range ids {
		if delete(set, id); mode == pb.Mode_MODE_REMOVE {
			continue
		}
		selection, err := parse(i)
		if err != nil {
			ack.Rejections = append(ack.Rejections, &pb.Rejection{Index: uint32(i), Reason: invalidQuery, Message: err.Error()})
		} else if set[id] = selection; !proto.Equal(before[id].query, selection.query) {
			added = append(added, id)
		}
	}
	return ack, added
}

func (s service) ReplaceWatches(stream pb.WatchService_ReplaceWatchesServer) error {
	_ = stream.SendHeader(nil)
	send := func(id string, events ...*pb.Event) {
		_ = stream.Send(&pb.ReplaceWatchesResponse{Response: &pb.ReplaceWatchesResponse_Batch{Batch: &pb.Batch{Id: id, Events: events}}})
	}
	entries := map[string]selection{}
	return follow(stream.Context(), s.store, 0, stream.Recv, func(request *pb.ReplaceWatchesRequest, log []change) {
		var ids []string
		for _, watch := range request.Watches {
			ids = append(ids, watch.Id)
		}
		ack, added := update(entries, request.Mode, ids, func(i int) (selection, error) { return newSelection(request.Watches[i].Query, "") })
		_ = stream.Send(&pb.ReplaceWatchesResponse{Response: &pb.ReplaceWatchesResponse_Ack{Ack: ack}})
		for _, id := range added {
			events, _ := entries[id].snapshot(log)
			send(id, events...)
		}
	}, func(c change) {
		for id, selection := range entries {
			if event, _ := selection.event(c); event != nil {
				send(id, event)
			}
		}
	}, func() { _ = stream.Send(&pb.ReplaceWatchesResponse{}) })
}

func (s service) Track(stream pb.WatchService_TrackServer) error {
	_ = stream.SendHeader(nil)
	send := func(events ...*pb.TrackEvent) { _ = stream.Send(&pb.TrackResponse{Events: events}) }
	trigger := func(o watchgate.Observer, cause pb.TriggerCause, q *pb.Query, namespace, name, version string) {
		send(&pb.TrackEvent{Event: &pb.TrackEvent_Trigger{Trigger: &pb.Trigger{
			Observer: &pb.Observer{Namespace: o.Namespace, Name: o.Name, Kind: o.Kind}, Cause: cause, References: []*pb.Query{q},
			Object: &pb.ObjectRef{ApiVersion: q.ApiVersion, Kind: q.Kind, Namespace: namespace, Name: name}, ResourceVersion: version,
		}}})
	}
	observers := map[watchgate.Observer]map[string]selection{}
	return follow(stream.Context(), s.store, 0, stream.Recv, func(request *pb.TrackRequest, log []change) {
		o := watchgate.Observer{Namespace: request.Observer.Namespace, Name: request.Observer.Name, Kind: request.Observer.Kind}
		if observers[o] == nil {
			observers[o] = map[string]selection{}
		}
		var ids []string
		for _, reference := range request.References {
			ids = append(ids, reference.String())
		}
		ack, added := update(observers[o], request.Mode, ids, func(i int) (selection, error) {
			q := request.References[i]
			if !request.AllowWholeKind && q.Name+q.LabelSelector+q.OwnerUid == "" {
				return selection{}, errors.New("a reference needs a name, a label selector or an owner")
			}
			return newSelection(q, o.Namespace)
		})
		send(&pb.TrackEvent{Event: &pb.TrackEvent_Ack{Ack: ack}})
		for _, id := range added {
			reference := observers[o][id]
			if _, etag := reference.list(log); etag != request.Etag {
				trigger(o, pb.TriggerCause_TRIGGER_CAUSE_CATCH_UP, reference.query, reference.namespace, reference.query.Name, versionOf(len(log)))
			}
		}
	}, func(c change) {
		for o, references := range observers {
			for _, reference := range references {
				if event, cause := reference.event(c); event != nil {
					trigger(o, cause, reference.query, c.new.key.namespace, c.new.key.name, c.new.GetResourceVersion())
				}
			}
		}
	}, func() { send() })
}
