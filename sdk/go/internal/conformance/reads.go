package main

import (
	"context"
	"errors"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"watchgate"
	"watchgate/internal/widget"
)

// reader is a client, or the reads of a reconcile.
type reader interface {
	Get(context.Context, watchgate.Query, runtime.Object) (watchgate.ReadInfo, error)
	List(context.Context, watchgate.Query, runtime.Object) (watchgate.ReadInfo, error)
}

func (d *driver) read(ctx context.Context, from reader, id, verb string, q watchgate.Query) (err error) {
	var list unstructured.UnstructuredList
	if verb == "list" {
		_, err = from.List(ctx, q, &list)
	} else {
		list.Items = make([]unstructured.Unstructured, 1)
		if _, err = from.Get(ctx, q, &list.Items[0]); apierrors.IsNotFound(err) {
			return nil
		}
	}
	if err == nil {
		d.printObjects(id, list.Items)
	}
	return err
}

func (d *driver) reconcile(ctx context.Context, c command) error {
	tracker, observer := d.tracker(ctx, 0), watchgate.Observer{Namespace: c.Namespace, Name: c.ID}
	reads := tracker.Begin(observer)
	if c.Confined {
		reads = tracker.Bind(observer).Begin()
	}
	if c.Wrote != nil {
		if err := reads.Wrote(&unstructured.Unstructured{Object: c.Wrote}); err != nil {
			return err
		}
	}
	for _, read := range c.Reads {
		if err := d.read(ctx, reads, c.ID, read.Verb, read.Query); err != nil {
			return err
		}
	}
	return reads.Finish(ctx)
}

func (d *driver) listTyped(ctx context.Context, c command) error {
	var list widget.WidgetList
	_, err := d.client.List(ctx, c.Query, &list)
	var each interface{ Unwrap() []error }
	if err != nil && !errors.As(err, &each) {
		return err
	}
	for _, item := range list.Items {
		d.print(line{ID: c.ID, Type: watchgate.Added, Object: &item})
	}
	if err != nil {
		for _, err := range each.Unwrap() {
			d.printEvent(c.ID, watchgate.Event{Type: watchgate.Error, Err: err})
		}
	}
	return nil
}
