// Package fake is a gateway in memory, for unit tests that have no cluster.
//
// Its client is a real one, so watches, reads, informers, registrars and trackers all work. A query
// may have a kind (not a Resource), namespaces, a Name, a LabelSelector and an OwnerUID; anything else
// is an invalid query. Every kind is served, everything is permitted, and leases never expire.
package fake

import (
	"encoding/json"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"google.golang.org/grpc"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	kubescheme "k8s.io/client-go/kubernetes/scheme"

	"watchgate"
	pb "watchgate/watchgatev1"
)

// Gateway serves the objects that a test sets. It is safe for concurrent use.
type Gateway struct {
	// Client is connected to it.
	Client *watchgate.Client

	t      testing.TB
	scheme *runtime.Scheme
	store  *store
}

// Start runs a gateway without objects until the test ends. A nil scheme has Kubernetes' built-in types.
func Start(t testing.TB, scheme *runtime.Scheme) *Gateway {
	t.Helper()
	if scheme == nil {
		scheme = kubescheme.Scheme
	}
	g := &Gateway{t: t, scheme: scheme, store: &store{changed: make(chan struct{})}}
	// The path of t.TempDir can be too long for a socket.
	folder, err := os.MkdirTemp("", "watchgate")
	g.check(err)
	t.Cleanup(func() { _ = os.RemoveAll(folder) })
	listener, err := net.Listen("unix", filepath.Join(folder, "socket"))
	g.check(err)
	server := grpc.NewServer(grpc.WaitForHandlers(true))
	pb.RegisterWatchServiceServer(server, service{store: g.store})
	go server.Serve(listener)
	t.Cleanup(server.Stop)
	g.Client, err = watchgate.New("unix:"+listener.Addr().String(), watchgate.WithScheme(scheme))
	g.check(err)
	t.Cleanup(g.Client.Close)
	return g
}

// Set creates or replaces an object. As a write does, it fills in the object's resourceVersion, and
// its UID if it has none.
func (g *Gateway) Set(object runtime.Object) {
	g.t.Helper()
	g.write(object, false)
}

// Delete removes the object of this kind, namespace and name, which must exist.
func (g *Gateway) Delete(object runtime.Object) {
	g.t.Helper()
	g.write(object, true)
}

func (g *Gateway) write(given runtime.Object, deleted bool) {
	g.t.Helper()
	kinds, _, err := g.scheme.ObjectKinds(given)
	g.check(err)
	metadata, ok := given.(metav1.Object)
	if !ok || metadata.GetName() == "" {
		g.t.Fatalf("fake: the %T has no name", given)
	}
	g.store.Lock()
	defer g.store.Unlock()
	key := key{kinds[0], metadata.GetNamespace(), metadata.GetName()}
	old, version := latest(g.store.log)[key], versionOf(len(g.store.log)+1)
	switch {
	case deleted && old == nil:
		g.t.Fatalf("fake: there is no %s %q to delete", key.kind.Kind, key.name)
	case deleted:
		given = old.Object.(runtime.Object).DeepCopyObject()
		metadata = given.(metav1.Object)
	case metadata.GetUID() == "" && old != nil:
		metadata.SetUID(old.GetUID())
	case metadata.GetUID() == "":
		metadata.SetUID(types.UID("uid-" + version))
	}
	metadata.SetResourceVersion(version)
	kept := given.DeepCopyObject()
	kept.GetObjectKind().SetGroupVersionKind(key.kind)
	text, err := json.Marshal(kept)
	g.check(err)
	g.store.append(change{old, &object{kept.(metav1.Object), key, string(text)}, deleted})
}

func (g *Gateway) check(err error) {
	g.t.Helper()
	if err != nil {
		g.t.Fatalf("fake: %v", err)
	}
}

// versionOf is the resourceVersion after this many changes. It avoids "0", which means any.
func versionOf(changes int) string { return strconv.Itoa(changes + 1) }
