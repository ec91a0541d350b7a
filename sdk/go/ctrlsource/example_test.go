package ctrlsource_test

import (
	"context"
	"errors"
	"log"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"watchgate"
	"watchgate/ctrlsource"
)

var (
	ctx    context.Context
	client *watchgate.Client
	mgr    manager.Manager
)

func Example() {
	tracker := client.Tracker(ctx, 0)
	reconciler := reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
		reads := tracker.Begin(ctrlsource.Observer(request))
		var settings corev1.ConfigMap
		if _, err := reads.Get(ctx, watchgate.Query{Name: "settings"}, &settings); err != nil && !apierrors.IsNotFound(err) {
			return reconcile.Result{}, err
		}
		log.Println(request, "has the settings", settings.ResourceVersion)
		return reconcile.Result{}, reads.Finish(ctx)
	})

	registrar := client.Registrar(ctx, "pods")
	c, err := controller.New("pods", mgr, controller.Options{Reconciler: reconciler})
	if err != nil {
		log.Fatal(err)
	}
	if err := errors.Join(
		c.Watch(ctrlsource.Tracker(tracker)),
		c.Watch(ctrlsource.Registrar(registrar, &handler.EnqueueRequestForObject{})),
		mgr.AddReadyzCheck("pods", registrar.Healthz),
		mgr.AddReadyzCheck("references", tracker.Healthz),
		registrar.Add(ctx, "pods", watchgate.Query{Type: &corev1.Pod{}}),
	); err != nil {
		log.Fatal(err)
	}
}
