// Command conformance is the Go SDK's driver for the suite that tests/conformance describes.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"

	"watchgate"
)

const (
	stopped    watchgate.EventType = "STOPPED"
	replaced   watchgate.EventType = "REPLACED"
	reconciled watchgate.EventType = "RECONCILED"
	health     watchgate.EventType = "HEALTH"
)

type command struct {
	Op, ID                           string
	Server, CA, Cert, Key, TokenFile string
	Query                            watchgate.Query
	WaitForKind                      bool
	Lease                            float64
	Queries                          []watchgate.Query
	Watches                          map[string]watchgate.Query
	Reads                            []struct {
		Verb  string
		Query watchgate.Query
	}
	Namespace string
	Confined  bool
	Wrote     map[string]any
}

type line struct {
	ID      string                 `json:"id"`
	Type    watchgate.EventType    `json:"type"`
	Object  runtime.Object         `json:"object,omitempty"`
	State   watchgate.State        `json:"state,omitempty"`
	Reason  watchgate.Reason       `json:"reason,omitempty"`
	Cause   watchgate.TriggerCause `json:"cause,omitempty"`
	Message string                 `json:"message,omitempty"`
	Healthy *bool                  `json:"healthy,omitempty"`
}

type driver struct {
	client    *watchgate.Client
	watches   map[string]func()
	registrar *watchgate.Registrar
	// pauseRegistrar ends the printing of the registrar's events.
	pauseRegistrar func()
	// trackers is keyed by lease.
	trackers map[float64]*watchgate.Tracker
	printing sync.Mutex
}

func main() {
	d := &driver{watches: map[string]func(){}, trackers: map[float64]*watchgate.Tracker{}}
	for commands := json.NewDecoder(os.Stdin); ; {
		var c command
		err := commands.Decode(&c)
		if errors.Is(err, io.EOF) {
			return
		}
		if err == nil {
			err = d.run(context.Background(), c)
		}
		if watchgate.ReasonOf(err) != "" && c.Op != "connect" {
			d.printEvent(c.ID, watchgate.Event{Type: watchgate.Error, Err: err})
		} else if err != nil {
			log.Fatal(err)
		}
	}
}

func (d *driver) run(ctx context.Context, c command) (err error) {
	if d.client == nil && c.Op != "connect" {
		return errors.New("connect must come first")
	}
	switch c.Op {
	case "connect":
		d.client, err = watchgate.New(c.Server,
			watchgate.WithCAFile(c.CA), watchgate.WithIdentityFiles(c.Cert, c.Key), watchgate.WithTokenFile(c.TokenFile))
		return err
	case "watch":
		c.Query.WaitForKind = c.WaitForKind
		d.watches[c.ID] = background(ctx, func(ctx context.Context) {
			for event := range d.client.Events(ctx, c.Query) {
				d.printEvent(c.ID, event)
			}
		})
	case "stop":
		if stop := d.watches[c.ID]; stop != nil {
			stop()
		}
		d.print(line{ID: c.ID, Type: stopped})
	case "register":
		d.needRegistrar(ctx)
		return d.registrar.Add(ctx, c.ID, c.Query)
	case "unregister":
		d.needRegistrar(ctx)
		// An event that was taken before the removal must not be printed after STOPPED.
		d.pauseRegistrar()
		defer d.printRegistrar(ctx)
		return d.printAfter(d.registrar.Remove(ctx, c.ID), c.ID, stopped)
	case "replaceWatches":
		d.needRegistrar(ctx)
		d.pauseRegistrar()
		defer d.printRegistrar(ctx)
		return d.printAfter(d.registrar.Replace(ctx, c.Watches), c.ID, replaced)
	case "track":
		return d.tracker(ctx, c.Lease).Track(ctx, watchgate.Observer{Name: c.ID}, c.Query)
	case "replace":
		return d.printAfter(d.tracker(ctx, c.Lease).Replace(ctx, watchgate.Observer{Name: c.ID}, c.Queries...), c.ID, replaced)
	case "get", "list":
		return d.printAfter(d.read(ctx, d.client, c.ID, c.Op, c.Query), c.ID, watchgate.Synced)
	case "listTyped":
		return d.printAfter(d.listTyped(ctx, c), c.ID, watchgate.Synced)
	case "reconcile":
		return d.printAfter(d.reconcile(ctx, c), c.ID, watchgate.Synced)
	case "control":
		return d.control(ctx, c)
	default:
		return fmt.Errorf("unknown op %q", c.Op)
	}
	return nil
}

// background runs work until the result is called, which waits for it to return.
func background(ctx context.Context, work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running wait.Group
	running.Start(func() { work(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}

func (d *driver) needRegistrar(ctx context.Context) {
	if d.registrar == nil {
		d.registrar = d.client.Registrar(ctx, "conformance")
		d.printRegistrar(ctx)
	}
}

func (d *driver) printRegistrar(ctx context.Context) {
	d.pauseRegistrar = background(ctx, func(ctx context.Context) {
		for id, event := range d.registrar.Events(ctx) {
			d.printEvent(id, event)
		}
	})
}

func (d *driver) tracker(ctx context.Context, lease float64) *watchgate.Tracker {
	if d.trackers[lease] == nil {
		d.trackers[lease] = d.client.Tracker(ctx, time.Duration(lease*float64(time.Second)))
		go d.printTracker(ctx, d.trackers[lease])
	}
	return d.trackers[lease]
}

func (d *driver) printTracker(ctx context.Context, tracker *watchgate.Tracker) {
	for e := range tracker.Events(ctx) {
		if e.Type != watchgate.ConditionChanged {
			d.print(line{ID: e.Observer.Name, Type: e.Type, Cause: e.Cause, Reason: watchgate.ReasonOf(e.Err)})
		}
	}
}

// printAfter prints that a call is done, unless it failed.
func (d *driver) printAfter(err error, id string, done watchgate.EventType) error {
	if err == nil {
		d.print(line{ID: id, Type: done})
	}
	return err
}

func (d *driver) printObjects(id string, objects []unstructured.Unstructured) {
	for _, object := range objects {
		d.print(line{ID: id, Type: watchgate.Added, Object: &object})
	}
}

func (d *driver) printEvent(id string, e watchgate.Event) {
	switch e.Type {
	case watchgate.Bookmark:
	case watchgate.Error:
		log.Printf("%s: %v", id, e.Err)
		d.print(line{ID: id, Type: e.Type, Reason: watchgate.ReasonOf(e.Err), Message: e.Err.Error()})
	default:
		d.print(line{ID: id, Type: e.Type, Object: e.Object, State: e.Condition.State, Reason: e.Condition.Reason})
	}
}

func (d *driver) print(l line) {
	d.printing.Lock()
	defer d.printing.Unlock()
	if err := json.NewEncoder(os.Stdout).Encode(l); err != nil {
		log.Fatal(err)
	}
}
