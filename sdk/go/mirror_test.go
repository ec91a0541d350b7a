package watchgate

import (
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"

	pb "watchgate/watchgatev1"
)

func mustResolve(t *testing.T, q Query) *resolved {
	t.Helper()
	query, err := (&Client{scheme: scheme.Scheme}).resolveStream(q)
	if err != nil {
		t.Fatal(err)
	}
	return query
}

// The word is NAME UID VERSION run together. The version x does not decode.
func rawObject(word string) *pb.KubeObject {
	raw := &pb.KubeObject{Name: word[:1], Uid: word[1:2], ResourceVersion: word[2:]}
	data := "{}"
	raw.Fingerprint = uint64(crc32.ChecksumIEEE([]byte(word)))
	if raw.ResourceVersion == "x" {
		data = "7"
	}
	raw.Json = fmt.Sprintf(`{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":%q,"uid":%q,"resourceVersion":%q},"data":%s}`,
		raw.Name, raw.Uid, raw.ResourceVersion, data)
	return raw
}

func inProtobuf(raw *pb.KubeObject) *pb.KubeObject {
	object, kind, _ := scheme.Codecs.UniversalDeserializer().Decode([]byte(raw.Json), nil, nil)
	object.GetObjectKind().SetGroupVersionKind(*kind)
	raw.Protobuf, _ = runtime.Encode(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), object)
	raw.Json, raw.Fingerprint = "", ^raw.Fingerprint
	return raw
}

// Words are [ and ] for snapshot and synced, an object, -OBJECT for its deletion, ~OBJECT for its
// text as two fragments, =OBJECT for kept, %OBJECT for protobuf, ! for a lost connection and
// STATE:REASON for a condition.
func play(m *mirror, script string) string {
	var out []string
	show := func(object runtime.Object) string {
		c := object.(*corev1.ConfigMap)
		return c.Name + string(c.UID) + c.ResourceVersion
	}
	m.emit = func(e Event) {
		switch e.Type {
		case Added:
			out = append(out, "+"+show(e.Object))
		case Modified:
			out = append(out, show(e.Old())+">"+show(e.Object))
		case Deleted:
			out = append(out, "-"+show(e.Object)+":"+string(e.Cause))
		case ConditionChanged:
			out = append(out, string(e.Condition.State)+":"+string(e.Condition.Reason))
		default:
			out = append(out, string(e.Type))
		}
	}
	for word := range strings.FieldsSeq(script) {
		event := &pb.Event{}
		switch state, reason, isCondition := strings.Cut(word, ":"); {
		case word == "!":
			m.disconnect(newError(ReasonDisconnected, ""))
		case word == "[":
			event.Event = &pb.Event_Snapshot{}
		case word == "]":
			event.Event = &pb.Event_Synced{}
		case isCondition:
			event.Event = &pb.Event_Condition{Condition: &pb.Condition{State: pb.State(pb.State_value["STATE_"+state]), Reason: reason}}
		case word[0] == '-':
			event.Event = &pb.Event_Deleted{Deleted: &pb.Deletion{Object: rawObject(word[1:]), Cause: pb.DeletionCause_DELETION_CAUSE_DELETED}}
		case word[0] == '=':
			event.Event = &pb.Event_Kept{Kept: &pb.Kept{Fingerprints: []uint64{rawObject(word[1:]).Fingerprint}}}
		case word[0] == '%':
			event.Event = &pb.Event_Added{Added: inProtobuf(rawObject(word[1:]))}
		case word[0] == '~':
			text := rawObject(word[1:]).Json
			m.apply(&pb.Event{Event: &pb.Event_Fragment{Fragment: &pb.Fragment{Json: text[:9]}}})
			event.Event = &pb.Event_Fragment{Fragment: &pb.Fragment{Json: text[9:]}}
		default:
			event.Event = &pb.Event_Added{Added: rawObject(word)}
		}
		m.apply(event)
	}
	return strings.Join(out, " ")
}

func TestMirror(t *testing.T) {
	for _, c := range []struct {
		name                string
		view                View
		holds, script, want string
	}{
		{"a later snapshot becomes exact differences", 0, "a11 b11 c11 d11", "[ a11 b12 d21 e11 ]", "b11>b12 -d11:INFERRED +d21 +e11 -c11:MISSING LIVE:RESYNCED"},
		{"an interrupted snapshot neither loses nor invents a deletion", 0, "a11 b11", "[ a11 ! ! [ b11 ]", "STALE:DISCONNECTED -a11:MISSING LIVE:RESYNCED"},
		{"a stale snapshot is admitted once the gateway is live", 0, "a11", "[ a12 STALE:X ] LIVE:LOADED", "a11>a12 STALE:X LIVE:RESYNCED"},
		{"or once another replica is", 0, "a11", "[ a12 STALE:X ] ! ] ! ]", "a11>a12 STALE:X STALE:DISCONNECTED LIVE:RESYNCED STALE:DISCONNECTED LIVE:LOADED"},
		{"the caller is not live before a snapshot's deletions", 0, "a11", "STALE:X [ LIVE:LOADED ]", "STALE:X -a11:MISSING LIVE:RESYNCED"},
		{"a narrowed snapshot ignores a version alone", ViewMetadata, "a11", "[ a12 ] a13", "LIVE:RESYNCED a11>a13"},
		{"what is kept stays", 0, "a11 b11 c1x d11", "! [ =a11 b12 =c1x ] a12", "STALE:DISCONNECTED b11>b12 -d11:MISSING LIVE:RESYNCED a11>a12"},
		{"but only for its own snapshot", 0, "a11 b11", "[ =a11 ! [ =b11 [ ]", "STALE:DISCONNECTED -a11:MISSING -b11:MISSING LIVE:RESYNCED"},
		{"another encoding is no change", 0, "a11 b11", "[ %a11 %b12 ] [ %a11 %b12 ] [ a11 b12 ]", "b11>b12 LIVE:RESYNCED LIVE:RESYNCED LIVE:RESYNCED"},
		{"a cold replica may have nothing to send", 0, "a11", "! LIVE:RELISTED ]", "STALE:DISCONNECTED LIVE:RELISTED"},
		{"fragments join", 0, "", "~a17 a11", "+a17"},
		{"a snapshot discards fragments", 0, "", "~a16 [ ~a17 a11", "+a17"},
		{"a lost connection discards fragments", 0, "", "~a16 ! a11", "STALE:DISCONNECTED +a11"},
		{"a resumed stream is live", 0, "", "! ]", "STALE:DISCONNECTED LIVE:LOADED"},
		{"unless the gateway is stale", 0, "", "! STALE:X ]", "STALE:DISCONNECTED STALE:X"},
		{"a cold replica leaves the caller loaded", 0, "a11", "! PENDING:X", "STALE:DISCONNECTED STALE:X"},
		{"namespaces left out are reported after a snapshot", 0, "", "[ LIVE:FORBIDDEN ] LIVE:LOADED", "LIVE:RESYNCED LIVE:FORBIDDEN LIVE:LOADED"},
		{"and stay left out across one", 0, "", "LIVE:FORBIDDEN [ ]", "LIVE:FORBIDDEN LIVE:RESYNCED LIVE:FORBIDDEN"},
		{"but not across connections", 0, "", "! LIVE:FORBIDDEN ] ! ]", "STALE:DISCONNECTED LIVE:FORBIDDEN STALE:DISCONNECTED LIVE:LOADED"},
		{"an unknown state is skipped", 0, "", "NOVEL:X", ""},
		{"a kind that went away takes its objects along", 0, "a11", "! PENDING:UNKNOWN_KIND [ LIVE:LOADED ]", "STALE:DISCONNECTED PENDING:UNKNOWN_KIND -a11:UNSERVED LIVE:LOADED SYNCED"},
		{"what never decoded is never deleted", 0, "", "a1x -a1x", "ERROR"},
		{"the first state that decodes is added", 0, "", "a1x a12", "ERROR +a12"},
		{"changes skip a state that does not decode", 0, "a11", "a1x a13 a1x -a1x", "ERROR a11>a13 ERROR -a13:DELETED"},
	} {
		m := newMirror(mustResolve(t, Query{Type: &corev1.ConfigMap{}, View: c.view}), nil)
		play(m, "[ "+c.holds+" ]")
		if got := play(m, c.script); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

func TestANamesakeUnderANewQueryProvesNoDeletion(t *testing.T) {
	m := newMirror(mustResolve(t, Query{Type: &corev1.ConfigMap{}}), nil)
	play(m, "[ a11 ]")
	m.expect(m.query)
	if got, want := play(m, "[ a21 ]"), "-a11:MISSING +a21 SYNCED"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestHeldHasTheLastFingerprintsThatFit(t *testing.T) {
	m := newMirror(mustResolve(t, Query{Type: &corev1.ConfigMap{}}), nil)
	expect := func(want ...uint64) {
		t.Helper()
		if got := m.fingerprints(); !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	}
	older := rawObject("a11")
	older.Fingerprint = 0
	play(m, "[")
	m.apply(&pb.Event{Event: &pb.Event_Added{Added: older}})
	if expect(); m.resync.dropHeld() {
		t.Error("a request without fingerprints was over a limit because of them")
	}

	play(m, "! [ %a11")
	fingerprint := inProtobuf(rawObject("a11")).Fingerprint
	if expect(fingerprint); !m.resync.dropHeld() {
		t.Error("the fingerprints were not dropped")
	}
	if expect(); m.resync.dropHeld() {
		t.Error("they were dropped twice")
	}
	play(m, "[")
	expect(fingerprint)

	held := m.resync.held(slices.Values(slices.Repeat([]uint64{1}, 1<<20)))
	if size := proto.Size(&pb.WatchRequest{Held: held}); size < 3<<20 || size > 4<<20-128<<10 {
		t.Errorf("the request has %d bytes", size)
	}
}

func TestProtobufComesInFragmentsAndMayBeMalformed(t *testing.T) {
	m := newMirror(mustResolve(t, Query{Type: &corev1.ConfigMap{}}), nil)
	body := inProtobuf(rawObject("a17")).Protobuf
	for piece := range slices.Chunk(body, 9) {
		m.apply(&pb.Event{Event: &pb.Event_Fragment{Fragment: &pb.Fragment{Protobuf: piece}}})
	}
	if got := play(m, "a11"); got != "+a17" {
		t.Errorf("got %q", got)
	}
	for _, bad := range [][]byte{body[1:], body[:4], body[:10], body[:len(body)/2]} {
		if _, err := m.query.decoder.decode(&pb.KubeObject{Protobuf: bad}); ReasonOf(err) != ReasonUndecodable {
			t.Errorf("%q gave %v", bad, err)
		}
	}
}

func TestOnlyBuiltInTypesAskForProtobuf(t *testing.T) {
	type extended struct{ corev1.Pod }
	for example, want := range map[runtime.Object]bool{
		&corev1.Pod{}: true, &extended{}: false, &metav1.PartialObjectMetadata{}: false, nil: false,
	} {
		if got := mustResolve(t, Query{Type: example, Resource: "pods"}).wire.Encoding; (got == pb.Encoding_ENCODING_PROTOBUF) != want {
			t.Errorf("%T asks for %s", example, got)
		}
	}
}
