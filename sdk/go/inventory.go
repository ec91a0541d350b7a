package watchgate

import (
	"cmp"
	"context"
	"hash/maphash"
	"iter"
	"reflect"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	pb "watchgate/watchgatev1"
)

type storeKey struct{}

// WithStore returns a context in which to run an informer on a [Client.ListerWatcher], given that
// informer's store. It saves a full list when a gateway restarts after an object was deleted, as the
// Deleted event can then carry a copy of the stored object. That copy passes through the informer's
// transform again. ctrlcache does this by itself.
func WithStore(ctx context.Context, store cache.KeyGetter) context.Context {
	return context.WithValue(ctx, storeKey{}, store)
}

// inventory is which objects a ListerWatcher has delivered, without their bodies. It lets a watch
// turn a snapshot into differences. The nil inventory is for a caller whose objects are not known.
type inventory map[cache.ObjectName]identity

type identity struct {
	fingerprint uint64
	// uid is a hash, which takes less memory.
	uid uint64
}

var uidSeed = maphash.MakeSeed()

func identityOf(raw *pb.KubeObject) identity {
	return identity{fingerprint: raw.GetFingerprint(), uid: maphash.String(uidSeed, raw.GetUid())}
}

func newInventory(objects []*pb.KubeObject) inventory {
	i := make(inventory, len(objects))
	for _, raw := range objects {
		i.record(watch.Added, raw)
	}
	return i
}

func (i inventory) record(kind watch.EventType, raw *pb.KubeObject) {
	if kind == watch.Deleted {
		delete(i, nameOf(raw))
	} else if i != nil {
		i[nameOf(raw)] = identityOf(raw)
	}
}

func (i inventory) fingerprints() iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		for _, object := range i {
			if !yield(object.fingerprint) {
				return
			}
		}
	}
}

// diff compares a snapshot with the inventory. It returns the objects that are gone or have a new
// UID, and those that are new or changed, oldest first.
func (i inventory) diff(added []*pb.KubeObject, kept map[uint64]bool) (gone []cache.ObjectName, changed []*pb.KubeObject) {
	sent := newInventory(added)
	for name, old := range i {
		if now, isSent := sent[name]; isSent && now.uid != old.uid || !isSent && !kept[old.fingerprint] {
			gone = append(gone, name)
		}
	}
	for _, raw := range added {
		if raw.GetFingerprint() == 0 || i[nameOf(raw)] != identityOf(raw) {
			changed = append(changed, raw)
		}
	}
	slices.SortFunc(gone, func(a, b cache.ObjectName) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	slices.SortFunc(changed, func(a, b *pb.KubeObject) int {
		return compareVersions(a.GetResourceVersion(), b.GetResourceVersion())
	})
	return gone, changed
}

// lastState returns a copy of an object from the store of [WithStore], or nil if there is none.
func (i inventory) lastState(ctx context.Context, name cache.ObjectName, d decoder) runtime.Object {
	store, ok := ctx.Value(storeKey{}).(cache.KeyGetter)
	if !ok {
		return nil
	}
	// The store may lag behind the watch, and a transform may have changed the type.
	stored, _, _ := store.GetByKey(name.String())
	if reflect.TypeOf(stored) != reflect.PointerTo(d.goType) ||
		maphash.String(uidSeed, string(stored.(metav1.Object).GetUID())) != i[name].uid {
		return nil
	}
	return stored.(runtime.Object).DeepCopyObject()
}
