package fake

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"

	pb "watchgate/watchgatev1"
)

const heartbeatInterval = 15 * time.Second

// store is every change so far. Each stream follows the log at its own pace.
type store struct {
	sync.Mutex
	log []change
	// changed is closed and replaced when the log grows.
	changed chan struct{}
}

type key struct {
	kind            schema.GroupVersionKind
	namespace, name string
}

type object struct {
	metav1.Object
	key  key
	json string
}

type change struct {
	old, new *object
	deleted  bool
}

func (o *object) wire() *pb.KubeObject {
	return &pb.KubeObject{Namespace: o.key.namespace, Name: o.key.name, Uid: string(o.GetUID()), ResourceVersion: o.GetResourceVersion(), Json: o.json}
}

func (s *store) append(c change) {
	s.log = append(s.log, c)
	close(s.changed)
	s.changed = make(chan struct{})
}

func (s *store) read() ([]change, <-chan struct{}) {
	s.Lock()
	defer s.Unlock()
	return s.log, s.changed
}

func latest(log []change) map[key]*object {
	objects := map[key]*object{}
	for _, c := range log {
		if objects[c.new.key] = c.new; c.deleted {
			delete(objects, c.new.key)
		}
	}
	return objects
}

// follow calls onChange for each change after the first from, and onRequest with the log so far.
// It returns when the context ends, as it also does if a Send fails.
func follow[R any](ctx context.Context, s *store, from int, recv func() (*R, error), onRequest func(*R, []change), onChange func(change), heartbeat func()) error {
	requests := make(chan *R)
	if recv != nil {
		go func() {
			for request, err := recv(); err == nil; request, err = recv() {
				select {
				case requests <- request:
				case <-ctx.Done():
				}
			}
		}()
	}
	ticks := time.Tick(heartbeatInterval)
	for request := (*R)(nil); ; {
		log, changed := s.read()
		for ; from < len(log); from++ {
			onChange(log[from])
		}
		if request != nil {
			onRequest(request, log)
			request = nil
		}
		select {
		case request = <-requests:
		case <-changed:
		case <-ticks:
			heartbeat()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

type selection struct {
	query  *pb.Query
	labels labels.Selector
	// namespace is the query's, or else its observer's.
	namespace string
}

func newSelection(q *pb.Query, defaultNamespace string) (selection, error) {
	supported := &pb.Query{ApiVersion: q.ApiVersion, Kind: q.Kind, Namespace: q.Namespace, Name: q.Name, LabelSelector: q.LabelSelector, OwnerUid: q.OwnerUid}
	// The encoding is only a preference, and the fake answers in JSON.
	supported.Encoding = q.Encoding
	if !proto.Equal(q, supported) {
		return selection{}, errors.New("the fake takes only a kind, namespaces, a name, a label selector and an owner")
	}
	selector, err := labels.Parse(q.LabelSelector)
	return selection{q, selector, cmp.Or(q.Namespace, defaultNamespace, "*")}, err
}

func (s selection) matches(o *object) bool {
	q := s.query
	return o != nil && o.key.kind == schema.FromAPIVersionAndKind(q.ApiVersion, q.Kind) &&
		(s.namespace == "*" || o.key.namespace == "" || slices.Contains(strings.Split(s.namespace, ","), o.key.namespace)) &&
		(q.Name == "" || q.Name == o.key.name) && s.labels.Matches(labels.Set(o.GetLabels())) &&
		(q.OwnerUid == "" || slices.ContainsFunc(o.GetOwnerReferences(), func(r metav1.OwnerReference) bool { return string(r.UID) == q.OwnerUid }))
}

// list returns what matches, sorted, and its etag.
func (s selection) list(log []change) (found []*pb.KubeObject, etag string) {
	for _, o := range latest(log) {
		if s.matches(o) {
			found = append(found, o.wire())
		}
	}
	slices.SortFunc(found, func(a, b *pb.KubeObject) int { return cmp.Compare(a.Namespace+"/"+a.Name, b.Namespace+"/"+b.Name) })
	etag = "versions"
	for _, o := range found {
		etag += " " + o.ResourceVersion
	}
	return found, etag
}

func (s selection) snapshot(log []change) (events []*pb.Event, etag string) {
	found, etag := s.list(log)
	events = append(events, &pb.Event{Event: &pb.Event_Snapshot{}})
	for _, o := range found {
		events = append(events, &pb.Event{Event: &pb.Event_Added{Added: o}})
	}
	return append(events, synced(len(log))), etag
}

func synced(changes int) *pb.Event {
	return &pb.Event{Event: &pb.Event_Synced{Synced: &pb.Synced{ResourceVersion: versionOf(changes)}}}
}

// event returns what a change is to this selection, or nil.
func (s selection) event(c change) (*pb.Event, pb.TriggerCause) {
	switch was, is := s.matches(c.old), !c.deleted && s.matches(c.new); {
	case was && is:
		return &pb.Event{Event: &pb.Event_Modified{Modified: c.new.wire()}}, pb.TriggerCause_TRIGGER_CAUSE_MODIFIED
	case is:
		return &pb.Event{Event: &pb.Event_Added{Added: c.new.wire()}}, pb.TriggerCause_TRIGGER_CAUSE_ADDED
	case was:
		deletion := &pb.Deletion{Object: c.new.wire(), Cause: pb.DeletionCause_DELETION_CAUSE_DELETED}
		if !c.deleted {
			deletion.Object.Json, deletion.Cause = c.old.json, pb.DeletionCause_DELETION_CAUSE_UNSELECTED
		}
		return &pb.Event{Event: &pb.Event_Deleted{Deleted: deletion}}, pb.TriggerCause_TRIGGER_CAUSE_DELETED
	}
	return nil, 0
}
