package watchgate

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	pb "watchgate/watchgatev1"
)

const (
	// The gateway's limit on one read.
	maxWrittenKinds = 64
	// A cache that lacks a write after this long may never get it: the cluster may have been restored.
	writeTimeout = time.Minute
)

// writes is the highest resourceVersion that each observer has written of each kind, oldest first.
type writes map[Observer][]write

type write struct {
	kind     schema.GroupVersionKind
	version  string
	recorded time.Time
}

func (w writes) record(observer Observer, kind schema.GroupVersionKind, version string, now time.Time) {
	all := w[observer]
	if i := slices.IndexFunc(all, func(old write) bool { return old.kind.GroupKind() == kind.GroupKind() }); i >= 0 {
		if newer(all[i].version, version) != version {
			return
		}
		all = slices.Delete(all, i, i+1)
	} else if len(all) == maxWrittenKinds {
		all = slices.Delete(all, 0, 1)
	}
	w[observer] = append(all, write{kind, version, now})
}

func (w writes) dropOld(observer Observer, now time.Time) {
	w[observer] = slices.DeleteFunc(w[observer], func(old write) bool { return now.Sub(old.recorded) > writeTimeout })
	if len(w[observer]) == 0 {
		delete(w, observer)
	}
}

func (w writes) wire(observer Observer) []*pb.KindVersion {
	var versions []*pb.KindVersion
	for _, write := range w[observer] {
		apiVersion, kind := write.kind.ToAPIVersionAndKind()
		versions = append(versions, &pb.KindVersion{ApiVersion: apiVersion, Kind: kind, ResourceVersion: write.version})
	}
	return versions
}
