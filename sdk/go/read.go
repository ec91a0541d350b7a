package watchgate

import (
	"context"
	"errors"
	"reflect"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	pb "watchgate/watchgatev1"
)

const (
	// A Get has no heartbeat, and may have to wait for a first list.
	getTimeout = 40 * time.Second
	// A read tries each address once, and then this many more times.
	extraAttempts = 2
)

// ReadInfo describes the answer to a read.
type ReadInfo struct {
	// Stale means that the gateway has lost the apiserver, so the answer may be old.
	Stale bool
	// LeftOut is a message that names the namespaces of a NamespaceSelector that a list lacks,
	// because the caller or the gateway may not read them. It is empty if there are none.
	LeftOut string
}

// Get reads one object, of any size, from the gateway's cache; into takes the place of the query's
// Type. The query needs a name, and a namespace if the kind has them. If the object does not exist,
// the error is one for apierrors.IsNotFound, and the ReadInfo still applies. With several
// namespaces or a NamespaceSelector, a match in more than one is an error.
//
// A transient error is retried a few times, on each address, and then returned.
func (c *Client) Get(ctx context.Context, q Query, into runtime.Object) (ReadInfo, error) {
	if into == nil {
		return ReadInfo{}, newError(ReasonInvalidQuery, "there is no object to read into")
	}
	q.Type = into
	query, err := c.resolve(q)
	if err != nil {
		return ReadInfo{}, err
	}
	response, err := c.get(ctx, query)
	if err != nil {
		return ReadInfo{}, err
	}
	info := ReadInfo{Stale: response.Stale}
	if response.Object == nil {
		return info, newError(ReasonNotFound, "%s %q not found", query.wire.Kind+query.wire.Resource, q.Name)
	}
	object, err := query.decoder.decode(response.Object)
	if err == nil {
		reflect.ValueOf(into).Elem().Set(reflect.ValueOf(object).Elem())
	}
	return info, err
}

// List reads every matching object into a list such as &corev1.PodList{}, whose items take the
// place of the query's Type. It retries as [Client.Get] does, and fails if any object does not
// decode, so that a partial list is never taken for a whole one.
func (c *Client) List(ctx context.Context, q Query, into runtime.Object) (ReadInfo, error) {
	var err error
	if q.Type, err = itemOf(into); err != nil {
		return ReadInfo{}, err
	}
	query, err := c.resolve(q)
	if err != nil {
		return ReadInfo{}, err
	}
	found, err := c.list(ctx, query.wire, q.MinResourceVersion)
	if err != nil {
		return ReadInfo{}, err
	}
	return ReadInfo{Stale: found.stale, LeftOut: found.leftOut}, found.decodeInto(into, query.decoder)
}

// itemOf returns an example of a list's items.
func itemOf(list runtime.Object) (runtime.Object, error) {
	items, err := meta.GetItemsPtr(list)
	if _, isList := list.(metav1.ListInterface); isList && err == nil {
		if item, ok := reflect.New(reflect.TypeOf(items).Elem().Elem()).Interface().(runtime.Object); ok {
			kind := list.GetObjectKind().GroupVersionKind()
			kind.Kind = strings.TrimSuffix(kind.Kind, "List")
			item.GetObjectKind().SetGroupVersionKind(kind)
			return item, nil
		}
	}
	return nil, newError(ReasonInvalidQuery, "%T is not a pointer to a list, such as &corev1.PodList{}", list)
}

func (c *Client) get(ctx context.Context, query *resolved) (*pb.GetResponse, error) {
	request := &pb.GetRequest{Query: query.wire, MinResourceVersion: query.MinResourceVersion}
	if err := sendable(request); err != nil {
		return nil, err
	}
	var response *pb.GetResponse
	err := c.read(ctx, func(call *call) (err error) {
		call.watchdog.Reset(getTimeout)
		response, err = call.stub.Get(call.ctx, request)
		return err
	})
	if f, ok := errors.AsType[*failure](err); !ok || f.reason != ReasonLimitExceeded || f.retryable {
		return response, err
	}
	// An object that is too big for one message can still be listed.
	found, err := c.list(ctx, query.wire, query.MinResourceVersion)
	response = &pb.GetResponse{Stale: found.stale}
	if len(found.objects) > 0 {
		response.Object = found.objects[0]
	}
	return response, err
}

type listing struct {
	objects []*pb.KubeObject
	version string
	stale   bool
	leftOut string
}

func (c *Client) list(ctx context.Context, query *pb.Query, minVersion string) (listing, error) {
	request := &pb.ListRequest{Query: query, MinResourceVersion: minVersion}
	if err := sendable(request); err != nil {
		return listing{}, err
	}
	var found listing
	err := c.read(ctx, func(call *call) error {
		stream, err := call.stub.List(call.ctx, request)
		if err != nil {
			return err
		}
		call.opened(stream)
		found = listing{}
		var pieces fragments
		for {
			response, err := receive(call, stream)
			if err != nil {
				return err
			}
			for _, event := range response.Events {
				switch event := event.GetEvent().(type) {
				case *pb.Event_Snapshot:
					found.objects, pieces = nil, nil
				case *pb.Event_Fragment:
					pieces = append(pieces, event.Fragment.GetJson()...)
				case *pb.Event_Added:
					found.objects = append(found.objects, pieces.join(event.Added))
				case *pb.Event_Condition:
					condition, _ := conditionOf(event.Condition)
					if found.stale = condition.State == Stale; condition.LeavesOutNamespaces() {
						found.leftOut = condition.Message
					}
				case *pb.Event_Synced:
					found.version = event.Synced.GetResourceVersion()
					// Reading to EOF closes the stream without an RST_STREAM.
					_, _ = receive(call, stream)
					return nil
				}
			}
		}
	})
	return found, err
}

func (l listing) decodeInto(list runtime.Object, d decoder) error {
	items := make([]runtime.Object, len(l.objects))
	for i, raw := range l.objects {
		var err error
		if items[i], err = d.decode(raw); err != nil {
			return err
		}
	}
	list.(metav1.ListInterface).SetResourceVersion(l.version)
	return meta.SetList(list, items)
}

func (c *Client) read(ctx context.Context, attempt func(*call) error) error {
	ctx, cancel := c.transport.bind(ctx)
	defer cancel()
	left := len(c.transport.targets) + extraAttempts
	return c.transport.withRetry(ctx, attempt, func(*failure) bool {
		left--
		return left > 0
	})
}
