package watchgate

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"
	"k8s.io/apimachinery/pkg/runtime"
)

// The packages of the types that Kubernetes itself serves.
var builtInPackages = []string{"k8s.io/api/", "k8s.io/apiextensions-apiserver/pkg/apis/", "k8s.io/kube-aggregator/pkg/apis/"}

// An object's envelope is this prefix and then a [runtime.Unknown], which has these fields.
const (
	protobufPrefix = "k8s\x00"
	typeMetaField  = 1
	rawField       = 2
)

// protobufMessage is the decoder that is generated for each built-in type.
type protobufMessage interface {
	Unmarshal([]byte) error
}

// takesProtobuf reports whether the type is a built-in one whose kinds are known. The method alone
// proves nothing, as a custom type can inherit it from an embedded one.
func (d decoder) takesProtobuf() bool {
	_, isMessage := d.empty().(protobufMessage)
	return isMessage && len(d.fitting) > 0 && slices.ContainsFunc(builtInPackages, func(prefix string) bool {
		return strings.HasPrefix(d.goType.PkgPath(), prefix)
	})
}

// unmarshalProtobuf decodes an object in its envelope. Unlike apimachinery's serializer, it does not
// copy the message first, and it sets the object's kind as JSON does.
func unmarshalProtobuf(body []byte, object runtime.Object) error {
	message, isMessage := object.(protobufMessage)
	if !isMessage {
		return fmt.Errorf("%T cannot be read from protobuf", object)
	}
	envelope, hasPrefix := bytes.CutPrefix(body, []byte(protobufPrefix))
	if !hasPrefix {
		return errors.New("the protobuf has no envelope")
	}
	var unknown runtime.Unknown
	for len(envelope) > 0 {
		number, wireType, size := protowire.ConsumeField(envelope)
		if size < 0 {
			return protowire.ParseError(size)
		}
		if wireType == protowire.BytesType {
			_, _, tagSize := protowire.ConsumeTag(envelope)
			switch value, _ := protowire.ConsumeBytes(envelope[tagSize:]); number {
			case typeMetaField:
				if err := unknown.TypeMeta.Unmarshal(value); err != nil {
					return err
				}
			case rawField:
				unknown.Raw = value
			}
		}
		envelope = envelope[size:]
	}
	object.GetObjectKind().SetGroupVersionKind(unknown.GroupVersionKind())
	return message.Unmarshal(unknown.Raw)
}
