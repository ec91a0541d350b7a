package ctrlsource_test

import (
	"context"
	"testing"
	"time"

	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"watchgate"
	"watchgate/ctrlsource"
	. "watchgate/internal/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// runController returns the names that a real controller reconciles.
func runController(t *testing.T, from source.Source) <-chan string {
	names := make(chan string, 100)
	startController(t, func(_ context.Context, request reconcile.Request) (reconcile.Result, error) {
		names <- request.String()
		return reconcile.Result{}, nil
	}, from)
	return names
}

func startController(t *testing.T, reconciler reconcile.Func, sources ...source.Source) {
	c, err := controller.NewUnmanaged("test", controller.Options{SkipNameValidation: ptr.To(true), Reconciler: reconciler})
	Check(t, err)
	for _, from := range sources {
		Check(t, c.Watch(from))
	}
	var running wait.Group
	running.Start(func() {
		if err := c.Start(t.Context()); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(running.Wait)
}

func TestATrackerDrivesAController(t *testing.T) {
	t.Parallel()
	cluster := NewCluster(t)
	tracker := Connect(t, StartGateway(t).Address).Tracker(t.Context(), 0)
	reconciled := runController(t, ctrlsource.Tracker(tracker))

	request := reconcile.Request{NamespacedName: types.NamespacedName{Namespace: cluster.Namespace, Name: "web"}}
	Check(t, tracker.Track(t.Context(), ctrlsource.Observer(request), watchgate.Query{Resource: "cm", Name: "a"}))
	Expect(t, reconciled, request.String())
	cluster.Create("a", "1")
	Expect(t, reconciled, request.String())
}

type recordingQueue struct {
	workqueue.TypedRateLimitingInterface[reconcile.Request]
	added chan string
}

func (q recordingQueue) Add(request reconcile.Request) { q.AddAfter(request, 0) }

func (q recordingQueue) AddAfter(request reconcile.Request, delay time.Duration) {
	q.added <- request.Name + " after " + delay.String()
}

func TestAReferenceThatTheGatewayMayNotWatchMakesNoBusyLoop(t *testing.T) {
	t.Parallel()
	cluster := NewCluster(t)
	tracker := Connect(t, StartGateway(t, "--kubeconfig", KubeconfigWith(t, cluster.Account("nobody"))).Address).Tracker(t.Context(), 0)
	queue := recordingQueue{added: make(chan string, 10)}
	Check(t, ctrlsource.Tracker(tracker).Start(t.Context(), queue))

	observer := watchgate.Observer{Namespace: cluster.Namespace, Name: "web"}
	Check(t, tracker.Track(t.Context(), observer, watchgate.Query{Resource: "cm", Name: "a"}))
	expectHealth(t, watchgate.ReasonGatewayForbidden, tracker.Healthz)
	Check(t, tracker.Forget(t.Context(), observer))
	if Check(t, tracker.Healthz(nil)); len(queue.added) > 0 {
		t.Errorf("enqueued %s", <-queue.added)
	}
}

func TestARegistrarDrivesAControllerThroughPredicates(t *testing.T) {
	t.Parallel()
	cluster := NewCluster(t)
	registrar := Connect(t, StartGateway(t).Address).Registrar(t.Context(), "test")
	reconciled := runController(t, ctrlsource.Registrar(registrar, &handler.EnqueueRequestForObject{}, predicate.LabelChangedPredicate{}))
	a, b := cluster.Namespace+"/a", cluster.Namespace+"/b"

	created := cluster.Create("a", "1")
	Check(t, registrar.Add(t.Context(), "x", watchgate.Query{Type: &corev1.ConfigMap{}, Namespace: cluster.Namespace}))
	Expect(t, reconciled, a)
	created.Data = nil
	_, err := cluster.CoreV1().ConfigMaps(cluster.Namespace).Update(t.Context(), created, metav1.UpdateOptions{})
	Check(t, err)
	cluster.Create("b", "1")
	Expect(t, reconciled, b)
	cluster.Update("a", "2")
	Expect(t, reconciled, a)
	cluster.Delete("b")
	Expect(t, reconciled, b)
}
