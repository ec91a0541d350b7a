package watchgate_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"

	"watchgate"
	. "watchgate/internal/testenv"
)

func registrarLines(t *testing.T, registrar *watchgate.Registrar) <-chan string {
	return lines(t, func(yield func(string) bool) {
		for id, event := range registrar.Events(t.Context()) {
			yield(id + ": " + describeEvent(event))
		}
	}, func(line string) string { return line })
}

func TestARegistrarChangesItsSetAndRegistersAgain(t *testing.T) {
	t.Parallel()
	cluster, gateway := NewCluster(t), StartGateway(t)
	cluster.Create("a", "1")
	cluster.Create("b", "2")
	proxy := StartProxy(t, gateway.Address)
	registrar := Connect(t, proxy.Address).Registrar(t.Context(), "test")
	events, q := registrarLines(t, registrar), configMaps(cluster)

	q.LabelSelector = "v=1"
	Check(t, registrar.Add(t.Context(), "x", q))
	Expect(t, events, "x: ADDED a=1", "x: SYNCED")
	q.LabelSelector = "v!=1"
	Check(t, registrar.Add(t.Context(), "x", q))
	Expect(t, events, "x: ADDED b=2", "x: DELETED a=1 MISSING", "x: SYNCED")

	err := registrar.Replace(t.Context(), map[string]watchgate.Query{"x": q, "bad": {Resource: "cm", LabelSelector: "a in"}})
	expectReason(t, err, watchgate.ReasonInvalidQuery)
	if ids := slices.Collect(maps.Keys(registrar.Watched())); !slices.Equal(ids, []string{"x"}) {
		t.Fatalf("watching %v", ids)
	}

	proxy.Disconnect()
	Expect(t, events, "x: STALE DISCONNECTED")
	caughtUp(t, gateway, cluster.Update("b", "3"))
	proxy.Route(gateway.Address)
	Expect(t, events, "x: MODIFIED b=3", "x: LIVE LOADED")

	// A change that is made during an outage waits for its end.
	proxy.Disconnect()
	Expect(t, events, "x: STALE DISCONNECTED")
	replaced := make(chan error)
	go func() { replaced <- registrar.Replace(t.Context(), nil) }()
	proxy.Route(gateway.Address)
	Check(t, Next(t, replaced))
	if watched := registrar.Watched(); len(watched) != 0 {
		t.Fatalf("watching %v", watched)
	}
}

func TestARegistrarCanBeChangedFromItsOwnLoopWithABacklog(t *testing.T) {
	t.Parallel()
	cluster := NewCluster(t)
	for i := range 100 {
		cluster.Create(fmt.Sprint("a", i), "1")
	}
	ctx, cancel := context.WithTimeout(t.Context(), Timeout)
	defer cancel()
	registrar := Connect(t, StartGateway(t).Address).Registrar(ctx, "test")
	Check(t, registrar.Add(ctx, "many", configMaps(cluster)))

	var seen []string
	for id, event := range registrar.Events(ctx) {
		if seen = append(seen, id+" "+string(event.Type)); id == "many" {
			Check(t, registrar.Replace(ctx, map[string]watchgate.Query{"one": {Resource: "cm", Namespace: cluster.Namespace, Name: "a7"}}))
		} else if event.Type == watchgate.Synced {
			cancel()
		}
	}
	if want := []string{"many ADDED", "one ADDED", "one SYNCED"}; !slices.Equal(seen, want) {
		t.Errorf("got %q", seen)
	}
	if err := registrar.Remove(t.Context(), "one"); !errors.Is(err, context.Canceled) || registrar.Err() == nil {
		t.Errorf("an ended registrar gave %v", err)
	}
}

func TestAWatchAndAnEntryWaitForALateKind(t *testing.T) {
	t.Parallel()
	cluster, client := NewCluster(t), Connect(t, StartGateway(t).Address)
	group := cluster.Namespace + ".test"
	q := watchgate.Query{APIVersion: group + "/v1", Kind: "Widget", WaitForKind: true}
	registrar := client.Registrar(t.Context(), "test")
	Check(t, registrar.Add(t.Context(), "w", q))
	watched, registered := follow(t, client, q), registrarLines(t, registrar)
	Expect(t, watched, "PENDING UNKNOWN_KIND")
	Expect(t, registered, "w: PENDING UNKNOWN_KIND")

	cluster.DefineWidgets()
	Expect(t, watched, "LIVE LOADED", "SYNCED")
	Expect(t, registered, "w: LIVE LOADED", "w: SYNCED")
}
