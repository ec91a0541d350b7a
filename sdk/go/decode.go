package watchgate

import (
	"reflect"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	pb "watchgate/watchgatev1"
)

// decoder makes objects of one Go type.
type decoder struct {
	goType reflect.Type
	// kind is empty if only the gateway can tell it.
	kind schema.GroupVersionKind
	// fitting is the kinds that the type can hold. With none, it can hold any.
	fitting []schema.GroupVersionKind
}

func newDecoder(scheme *runtime.Scheme, q Query) (decoder, error) {
	example := q.Type
	if example == nil {
		example = &unstructured.Unstructured{}
	}
	pointer := reflect.ValueOf(example)
	if _, ok := example.(metav1.Object); !ok || pointer.Kind() != reflect.Pointer || pointer.IsNil() {
		return decoder{}, newError(ReasonInvalidQuery, "%T is not a pointer to one object, such as &corev1.Pod{}", example)
	}
	d := decoder{goType: pointer.Type().Elem(), kind: example.GetObjectKind().GroupVersionKind()}
	switch example.(type) {
	case runtime.Unstructured, *metav1.PartialObjectMetadata:
	default:
		// A type that the scheme lacks will do if the query names the kind.
		d.fitting, _, _ = scheme.ObjectKinds(example)
	}
	if q.Kind != "" {
		d.kind = schema.FromAPIVersionAndKind(q.APIVersion, q.Kind)
	} else if d.kind.Kind == "" && len(d.fitting) > 0 {
		d.kind = d.fitting[0]
	}
	if d.kind.Kind == "" && q.Resource == "" {
		return decoder{}, newError(ReasonInvalidQuery,
			"the kind of %T is not known: set Resource, or APIVersion and Kind, or add the type to the client's scheme", example)
	}
	return d, nil
}

func (d decoder) empty() runtime.Object {
	return reflect.New(d.goType).Interface().(runtime.Object)
}

func (d decoder) decode(raw *pb.KubeObject) (runtime.Object, error) {
	object := d.empty()
	err := unmarshal(raw, object)
	kind := object.GetObjectKind().GroupVersionKind()
	// A failure may have come before the kind was read.
	if len(d.fitting) > 0 && !slices.Contains(d.fitting, kind) && (err == nil || kind.Kind != "" && kind.Version != "") {
		return nil, newError(ReasonUndecodable, "%q does not fit %T: it is a %s %s", nameOf(raw), object, kind.GroupVersion(), kind.Kind)
	}
	if err != nil {
		f := newError(ReasonUndecodable, "%q does not fit %T: %v", nameOf(raw), object, err)
		f.badObject = true
		return nil, f
	}
	return object, nil
}

func unmarshal(raw *pb.KubeObject, object runtime.Object) error {
	if isProtobuf(raw) {
		return unmarshalProtobuf(raw.GetProtobuf(), object)
	}
	if u, ok := object.(*unstructured.Unstructured); ok {
		// Its own UnmarshalJSON parses the text three times.
		return json.Unmarshal([]byte(raw.GetJson()), &u.Object)
	}
	return json.Unmarshal([]byte(raw.GetJson()), object)
}

func isProtobuf(raw *pb.KubeObject) bool {
	return len(raw.GetProtobuf()) > 0
}

// isBadObject tells one object that does not decode from a Go type that is wrong for the whole kind.
func isBadObject(err error) bool {
	f, ok := ownFailure(err)
	return ok && f.badObject
}

// decodeMetadata decodes only the kind and metadata of an object.
func (d decoder) decodeMetadata(raw *pb.KubeObject) (runtime.Object, error) {
	var partial metav1.PartialObjectMetadata
	if unmarshal(raw, &partial) != nil {
		return d.decode(raw)
	}
	text, _ := json.Marshal(&partial)
	return d.decode(&pb.KubeObject{Namespace: raw.GetNamespace(), Name: raw.GetName(), Json: string(text)})
}

// bookmark is an object with nothing but a version, as Kubernetes sends them.
func (d decoder) bookmark(version string, endsInitialEvents bool) watch.Event {
	object := d.empty()
	object.GetObjectKind().SetGroupVersionKind(d.kind)
	metadata := object.(metav1.Object)
	metadata.SetResourceVersion(version)
	if endsInitialEvents {
		metadata.SetAnnotations(map[string]string{metav1.InitialEventsAnnotationKey: "true"})
	}
	return watch.Event{Type: watch.Bookmark, Object: object}
}

func nameOf(raw *pb.KubeObject) cache.ObjectName {
	return cache.NewObjectName(raw.GetNamespace(), raw.GetName())
}

// fragments is the body so far of an object that is too big for one message.
type fragments struct {
	json, protobuf []byte
}

func (f *fragments) add(piece *pb.Fragment) {
	f.json, f.protobuf = append(f.json, piece.GetJson()...), append(f.protobuf, piece.GetProtobuf()...)
}

// join completes the object that follows them.
func (f *fragments) join(raw *pb.KubeObject) *pb.KubeObject {
	if len(f.json)+len(f.protobuf) > 0 && raw != nil {
		raw.Json, raw.Protobuf, *f = string(f.json), f.protobuf, fragments{}
	}
	return raw
}
