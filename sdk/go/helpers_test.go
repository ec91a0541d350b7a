package watchgate_test

import (
	"fmt"
	"iter"
	"testing"

	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"watchgate"
	. "watchgate/internal/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func configMaps(cluster *Cluster) watchgate.Query {
	return watchgate.Query{Type: &corev1.ConfigMap{}, Namespace: cluster.Namespace}
}

func describe(object any) string {
	switch object := object.(type) {
	case *corev1.ConfigMap:
		return object.Name + "=" + object.Data["v"]
	case *unstructured.Unstructured:
		return "unstructured " + object.GetName()
	}
	return fmt.Sprintf("%T", object)
}

func describeEvent(e watchgate.Event) string {
	switch e.Type {
	case watchgate.Bookmark:
		return ""
	case watchgate.Synced:
		return "SYNCED"
	case watchgate.ConditionChanged:
		return fmt.Sprint(e.Condition.State, " ", e.Condition.Reason)
	case watchgate.Error:
		return fmt.Sprint("ERROR ", watchgate.ReasonOf(e.Err))
	case watchgate.Deleted:
		return fmt.Sprint("DELETED ", describe(e.Object), " ", e.Cause)
	}
	return fmt.Sprint(e.Type, " ", describe(e.Object))
}

// lines reads a sequence in the background, and leaves out what is described as "".
func lines[E any](t *testing.T, events iter.Seq[E], describe func(E) string) <-chan string {
	described := make(chan string)
	go func() {
		defer close(described)
		for event := range events {
			if line := describe(event); line != "" {
				select {
				case described <- line:
				case <-t.Context().Done():
				}
			}
		}
	}()
	return described
}

func follow(t *testing.T, client *watchgate.Client, q watchgate.Query) <-chan string {
	return lines(t, client.Events(t.Context(), q), describeEvent)
}

// caughtUp waits until a gateway has seen a write, and so all earlier ones to that kind.
func caughtUp(t *testing.T, gateway *Gateway, written *corev1.ConfigMap) {
	t.Helper()
	q := watchgate.Query{Namespace: written.Namespace, Name: written.Name, MinResourceVersion: written.ResourceVersion}
	_, err := Connect(t, gateway.Address).Get(t.Context(), q, &corev1.ConfigMap{})
	Check(t, err)
}

func expectReason(t *testing.T, err error, want watchgate.Reason) {
	t.Helper()
	if got := watchgate.ReasonOf(err); got != want {
		t.Fatalf("got %q (%v), want %s", got, err, want)
	}
}

func describeAll[T any, P interface {
	*T
	runtime.Object
}](items []T) string {
	var described []string
	for i := range items {
		described = append(described, describe(P(&items[i])))
	}
	return fmt.Sprint(described)
}
