package main

import (
	"context"
	"log"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"watchgate"
	"watchgate/ctrlsource"
)

// control runs a controller of controller-runtime on a registrar of its own.
func (d *driver) control(ctx context.Context, c command) error {
	ctrllog.SetLogger(klog.Background())
	running, err := controller.NewUnmanaged(c.ID, controller.Options{
		SkipNameValidation: ptr.To(true),
		Reconciler: reconcile.Func(func(_ context.Context, request reconcile.Request) (reconcile.Result, error) {
			key := metav1.ObjectMeta{Namespace: request.Namespace, Name: request.Name}
			d.print(line{ID: c.ID, Type: reconciled, Object: &metav1.PartialObjectMetadata{ObjectMeta: key}})
			return reconcile.Result{}, nil
		}),
	})
	if err != nil {
		return err
	}
	registrar := d.client.Registrar(ctx, c.ID)
	healthy := registrar.Healthz(nil) == nil
	d.print(line{ID: c.ID, Type: health, Healthy: &healthy})
	if err := running.Watch(ctrlsource.Registrar(registrar, &handler.EnqueueRequestForObject{})); err != nil {
		return err
	}
	go func() {
		// This waits for a gateway that is down, during which the health stays as it is.
		if err := registrar.Add(ctx, c.ID, c.Query); err != nil {
			d.printEvent(c.ID, watchgate.Event{Type: watchgate.Error, Err: err})
			return
		}
		go func() { log.Print(running.Start(ctx)) }()
		for range time.Tick(20 * time.Millisecond) {
			if now := registrar.Healthz(nil) == nil; now != healthy {
				healthy = now
				d.print(line{ID: c.ID, Type: health, Healthy: &now})
			}
		}
	}()
	return nil
}
