package watchgate

import (
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	pb "watchgate/watchgatev1"
)

// Under the gateway's limit of 4 MiB, and of 120,000 items unless they are tiny.
const maxRequestBytes = 2 << 20

// Query selects objects of one kind. The gateway checks it, and reports all invalid fields at once.
type Query struct {
	// Type is an example of the Go type to decode into, such as &corev1.Pod{}. It also names the
	// kind, unless the fields below do. Nil means *unstructured.Unstructured.
	Type runtime.Object
	// APIVersion and Kind name the kind as a manifest does: "apps/v1", "Deployment".
	APIVersion, Kind string
	// Resource names the kind as kubectl does: "deploy", "deployments.v1.apps".
	Resource string

	// Namespace is one namespace; empty and "*" are all. It is ignored on a cluster-scoped kind.
	// [Query.InNamespaces] sets it to several.
	Namespace string
	// NamespaceSelector is a label selector on namespaces, "team=shop", which is followed as they
	// come and go. It cannot go with Namespace, or with a cluster-scoped kind.
	NamespaceSelector string
	// OwnerUID keeps only the objects that have an ownerReference to this UID.
	OwnerUID types.UID
	// Name is one name; empty is any.
	Name string
	// LabelSelector is as in Kubernetes: "app=web,tier in (a,b)".
	LabelSelector string
	// FieldSelector is as in Kubernetes: "spec.nodeName=node-1".
	FieldSelector string
	// Filter is a CEL expression over object: "object.spec.replicas > 3".
	Filter string
	// Shard is one part of the objects. The zero value is all.
	Shard Shard

	// View is how much of each object to send.
	View View
	// Fields keeps only these paths, such as "status.phase", and the object's identity. With Fields
	// or a View, a change that alters nothing kept sends and fires nothing.
	Fields []string

	// WaitForKind makes Watch and Events wait for a kind that is not served, rather than fail.
	WaitForKind bool
	// Bookmarks makes Watch send Bookmark events. The one that ends the initial objects has the
	// annotation [k8s.io/apimachinery/pkg/apis/meta/v1.InitialEventsAnnotationKey].
	Bookmarks bool
	// MinResourceVersion makes Get and List answer with nothing older, such as the version of a write.
	MinResourceVersion string
}

// InNamespaces returns the query with Namespace set to these, whose order does not matter.
//
// It is an error if there are none, or if one is empty, is "*" or has a comma, so that a computed
// list never selects more than it names.
func (q Query) InNamespaces(namespaces ...string) (Query, error) {
	if len(namespaces) == 0 {
		return Query{}, newError(ReasonInvalidQuery, "namespaces: the list is empty")
	}
	for _, name := range namespaces {
		if bare := strings.TrimSpace(name); bare == "" || bare == "*" || strings.Contains(name, ",") {
			return Query{}, newError(ReasonInvalidQuery, "namespaces: %q is not the name of one namespace", name)
		}
	}
	q.Namespace = strings.Join(slices.Compact(slices.Sorted(slices.Values(namespaces))), ",")
	return q, nil
}

// View is a predefined subset of an object. The zero value is all of it.
type View int32

const (
	// ViewNoManagedFields is all but metadata.managedFields.
	ViewNoManagedFields = View(pb.View_VIEW_NO_MANAGED_FIELDS)
	// ViewMetadata is only apiVersion, kind and metadata.
	ViewMetadata = View(pb.View_VIEW_METADATA)
	// ViewPartialObjectMetadata is ViewMetadata, but every new resourceVersion is a change, as in the
	// apiserver's metadata-only watch.
	ViewPartialObjectMetadata = View(pb.View_VIEW_PARTIAL_OBJECT_METADATA)
)

// Shard is one of Count disjoint parts, numbered from 0, that together hold every object.
type Shard struct {
	Index, Count uint32
}

// resolved is a query that is ready to send.
type resolved struct {
	Query
	wire *pb.Query
	// key is equal for queries that the gateway treats as equal.
	key     string
	decoder decoder
	// wholeKind is set on the reference of a tracked list, which needs no name or selector.
	wholeKind bool
}

func (c *Client) resolve(q Query) (*resolved, error) {
	d, err := newDecoder(c.scheme, q)
	if err != nil {
		return nil, err
	}
	q.Fields = slices.Clone(q.Fields)
	wire := &pb.Query{
		ApiVersion: q.APIVersion, Kind: q.Kind, Resource: q.Resource,
		Namespace: q.Namespace, NamespaceSelector: q.NamespaceSelector, Name: q.Name, OwnerUid: string(q.OwnerUID),
		LabelSelector: q.LabelSelector, FieldSelector: q.FieldSelector, Filter: q.Filter,
		View: pb.View(q.View), Fields: q.Fields,
	}
	if q.Resource == "" && q.Kind == "" {
		wire.ApiVersion, wire.Kind = d.kind.ToAPIVersionAndKind()
	}
	if q.Shard != (Shard{}) {
		wire.Shard = &pb.Shard{Index: q.Shard.Index, Count: q.Shard.Count}
	}
	if err := sendable(wire); err != nil {
		return nil, err
	}
	return &resolved{Query: q, wire: wire, key: keyOf(wire), decoder: d}, nil
}

// resolveStream is resolve for a watch or a list, which ask for protobuf if the type can be read from it.
func (c *Client) resolveStream(q Query) (*resolved, error) {
	query, err := c.resolve(q)
	if err == nil && query.decoder.takesProtobuf() {
		query.wire.Encoding = pb.Encoding_ENCODING_PROTOBUF
		query.key = keyOf(query.wire)
	}
	return query, err
}

// keyOf takes a query that is sendable or was received, and so encodes.
func keyOf(wire *pb.Query) string {
	key, _ := proto.MarshalOptions{Deterministic: true}.Marshal(wire)
	return string(key)
}

// sendable rejects a request that would end the stream, and end it again after each reconnect.
func sendable(message proto.Message) error {
	encoded, err := proto.Marshal(message)
	if err != nil {
		return newError(ReasonInvalidQuery, "cannot encode the request: %v", err)
	}
	if len(encoded) > maxRequestBytes {
		return newError(ReasonLimitExceeded, "the request is over 2 MiB: send it in parts")
	}
	return nil
}

// written returns the query as the caller gave it, for the caller to keep.
func (r *resolved) written() Query {
	q := r.Query
	q.Fields = slices.Clone(q.Fields)
	return q
}
