package watchgate

import (
	"context"
	"errors"
	"reflect"
	"strings"
	"time"

	"google.golang.org/grpc"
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
	// The most that the gateway sends in answer to a Get.
	maxGetBytes = 65 << 20
)

var errNoObject = newError(ReasonInvalidQuery, "there is no object to read into")

// ReadInfo describes the answer to a read.
type ReadInfo struct {
	// Stale means that the gateway has lost the apiserver, so the answer may be old.
	Stale bool
	// LeftOut is a message that names the namespaces of a NamespaceSelector that a list lacks,
	// because the caller or the gateway may not read them. It is empty if there are none.
	LeftOut string
	// FilterFailure is a message that names the first object on which the query's Filter failed,
	// and the cause. Such objects do not match. It is empty if there are none.
	FilterFailure string
}

// Get reads one object, of any size, from the gateway's cache; into takes the place of the query's
// Type. The query needs a name, and a namespace if the kind has them. If the object does not exist,
// the error is one for apierrors.IsNotFound, and the ReadInfo still applies. With several
// namespaces or a NamespaceSelector, a match in more than one is an error.
//
// A transient error is retried a few times, on each address, and then returned.
func (c *Client) Get(ctx context.Context, q Query, into runtime.Object) (ReadInfo, error) {
	if into == nil {
		return ReadInfo{}, errNoObject
	}
	q.Type = into
	query, err := c.resolve(q)
	if err != nil {
		return ReadInfo{}, err
	}
	found, err := c.get(ctx, &pb.ListRequest{Query: query.wire, MinResourceVersion: q.MinResourceVersion})
	if err != nil {
		return ReadInfo{}, err
	}
	return found.info(), found.decodeOne(into, query)
}

// List reads every matching object into a list such as &corev1.PodList{}, whose items take the
// place of the query's Type. It retries as [Client.Get] does.
//
// If objects do not decode it fails, so that a partial list is never taken for a whole one. The
// error then has [ReasonUndecodable] and joins one error for each, and the list has the others.
func (c *Client) List(ctx context.Context, q Query, into runtime.Object) (ReadInfo, error) {
	var err error
	if q.Type, err = itemOf(into); err != nil {
		return ReadInfo{}, err
	}
	query, err := c.resolveStream(q)
	if err != nil {
		return ReadInfo{}, err
	}
	found, err := c.list(ctx, &pb.ListRequest{Query: query.wire, MinResourceVersion: q.MinResourceVersion})
	if err != nil {
		return ReadInfo{}, err
	}
	return found.info(), found.decodeAll(into, query.decoder)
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

// reader is [Client.get] or [Client.list].
type reader func(context.Context, *pb.ListRequest) (listing, error)

// listing is the answer to a read.
type listing struct {
	objects []*pb.KubeObject
	version string
	etag    string
	stale   bool
	leftOut string
	// filterFailure is as in [ReadInfo].
	filterFailure string
}

func (c *Client) get(ctx context.Context, like *pb.ListRequest) (listing, error) {
	request := &pb.GetRequest{Query: like.Query, MinResourceVersion: like.MinResourceVersion, Written: like.Written, AnySize: true}
	if err := sendable(request); err != nil {
		return listing{}, err
	}
	var response *pb.GetResponse
	err := c.read(ctx, func(call *call) (err error) {
		call.watchdog.Reset(getTimeout)
		response, err = call.stub.Get(call.ctx, request, grpc.MaxCallRecvMsgSize(maxGetBytes))
		return err
	})
	found := listing{etag: response.GetEtag(), stale: response.GetStale(), filterFailure: response.GetFilterFailure()}
	if object := response.GetObject(); object != nil {
		found.objects = []*pb.KubeObject{object}
	}
	return found, err
}

func (c *Client) list(ctx context.Context, request *pb.ListRequest) (listing, error) {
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
					found.objects, pieces = nil, fragments{}
				case *pb.Event_Fragment:
					pieces.add(event.Fragment)
				case *pb.Event_Added:
					found.objects = append(found.objects, pieces.join(event.Added))
				case *pb.Event_Condition:
					condition, _ := conditionOf(event.Condition)
					if found.stale = condition.State == Stale; condition.LeavesOutNamespaces() {
						found.leftOut = condition.Message
					} else if condition.Reason == ReasonFilterFailed {
						found.filterFailure = condition.Message
					}
				case *pb.Event_Synced:
					found.version, found.etag = event.Synced.GetResourceVersion(), response.Etag
					// Reading to EOF closes the stream without an RST_STREAM.
					_, _ = receive(call, stream)
					return nil
				}
			}
		}
	})
	return found, err
}

func (l listing) info() ReadInfo {
	return ReadInfo{Stale: l.stale, LeftOut: l.leftOut, FilterFailure: l.filterFailure}
}

func (l listing) decodeOne(into runtime.Object, query *resolved) error {
	if len(l.objects) == 0 {
		return newError(ReasonNotFound, "%s %q not found", query.wire.Kind+query.wire.Resource, query.Name)
	}
	object, err := query.decoder.decode(l.objects[0])
	if err == nil {
		reflect.ValueOf(into).Elem().Set(reflect.ValueOf(object).Elem())
	}
	return err
}

func (l listing) decodeAll(list runtime.Object, d decoder) error {
	var skipped []error
	if err := l.decodeInto(list, d, func(err error) { skipped = append(skipped, err) }); err != nil {
		return err
	}
	return errors.Join(skipped...)
}

// decodeInto fills a list, and calls skip for each object that does not decode.
func (l listing) decodeInto(list runtime.Object, d decoder, skip func(error)) error {
	items := make([]runtime.Object, 0, len(l.objects))
	for _, raw := range l.objects {
		switch item, err := d.decode(raw); {
		case err == nil:
			items = append(items, item)
		case isBadObject(err):
			skip(err)
		default:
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
