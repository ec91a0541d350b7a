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

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"watchgate"
)

const stopped watchgate.EventType = "STOPPED"

type command struct {
	Op, ID                           string
	Server, CA, Cert, Key, TokenFile string
	Query                            watchgate.Query
	WaitForKind                      bool
}

type line struct {
	ID     string                 `json:"id"`
	Type   watchgate.EventType    `json:"type"`
	Object runtime.Object         `json:"object,omitempty"`
	State  watchgate.State        `json:"state,omitempty"`
	Reason watchgate.Reason       `json:"reason,omitempty"`
	Cause  watchgate.TriggerCause `json:"cause,omitempty"`
}

type driver struct {
	client    *watchgate.Client
	watches   map[string]func()
	registrar *watchgate.Registrar
	// pauseRegistrar ends the printing of the registrar's events.
	pauseRegistrar func()
	tracker        *watchgate.Tracker
	printing       sync.Mutex
}

func main() {
	d := &driver{watches: map[string]func(){}}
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
		if err = d.registrar.Remove(ctx, c.ID); err == nil {
			d.print(line{ID: c.ID, Type: stopped})
		}
		return err
	case "track":
		if d.tracker == nil {
			d.tracker = d.client.Tracker(ctx, 0)
			go d.printTracker(ctx)
		}
		return d.tracker.Track(ctx, watchgate.Observer{Name: c.ID}, c.Query)
	case "get":
		var object unstructured.Unstructured
		if _, err = d.client.Get(ctx, c.Query, &object); err == nil {
			d.printObjects(c.ID, object)
		} else if apierrors.IsNotFound(err) {
			d.printObjects(c.ID)
			return nil
		}
		return err
	case "list":
		var list unstructured.UnstructuredList
		if _, err = d.client.List(ctx, c.Query, &list); err == nil {
			d.printObjects(c.ID, list.Items...)
		}
		return err
	default:
		return fmt.Errorf("unknown op %q", c.Op)
	}
	return nil
}

// background runs work until the result is called, which waits for it to return.
func background(ctx context.Context, work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { work(ctx) })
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

func (d *driver) printTracker(ctx context.Context) {
	for e := range d.tracker.Events(ctx) {
		if e.Type == watchgate.Triggered || e.Type == watchgate.Error {
			d.print(line{ID: e.Observer.Name, Type: e.Type, Cause: e.Cause, Reason: watchgate.ReasonOf(e.Err)})
		}
	}
}

func (d *driver) printObjects(id string, objects ...unstructured.Unstructured) {
	for _, object := range objects {
		d.print(line{ID: id, Type: watchgate.Added, Object: &object})
	}
	d.print(line{ID: id, Type: watchgate.Synced})
}

func (d *driver) printEvent(id string, e watchgate.Event) {
	switch e.Type {
	case watchgate.Bookmark:
	case watchgate.Error:
		log.Printf("%s: %v", id, e.Err)
		d.print(line{ID: id, Type: e.Type, Reason: watchgate.ReasonOf(e.Err)})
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
