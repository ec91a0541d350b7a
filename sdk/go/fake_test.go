package watchgate_test

import (
	"context"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"watchgate"
	"watchgate/fake"
	. "watchgate/internal/testenv"
)

func valued(name, value string) *corev1.ConfigMap {
	data := map[string]string{"v": value}
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, Labels: data}, Data: data}
}

func TestTheFakeServesEveryCall(t *testing.T) {
	t.Parallel()
	gateway := fake.Start(t, nil)
	gateway.Set(valued("a", "1"))
	client, q := gateway.Client, watchgate.Query{Type: &corev1.ConfigMap{}, LabelSelector: "v!=3"}
	registrar, tracker := client.Registrar(t.Context(), "test"), client.Tracker(t.Context(), 0)
	watched, registered, tracked := follow(t, client, q), registrarLines(t, registrar), trackerLines(t, tracker)
	informed := runInformer(t, client.ListerWatcher(q), &corev1.ConfigMap{})
	Check(t, registrar.Add(t.Context(), "x", q))
	var got corev1.ConfigMap
	if _, err := tracker.Begin(watchgate.Observer{Namespace: "shop", Name: "o"}).Get(t.Context(), named("a"), &got); describe(&got) != "a=1" {
		t.Fatalf("got %v, %v", got, err)
	}
	Expect(t, watched, "ADDED a=1", "SYNCED")

	gateway.Set(valued("a", "2"))
	gateway.Set(valued("a", "3"))
	gateway.Delete(valued("a", ""))
	Expect(t, watched, "MODIFIED a=2", "DELETED a=2 UNSELECTED")
	Expect(t, registered, "x: ADDED a=1", "x: SYNCED", "x: MODIFIED a=2", "x: DELETED a=2 UNSELECTED")
	Expect(t, informed, "add a=1", "update a=2", "delete a=2")
	Expect(t, tracked, "o: MODIFIED a", "o: MODIFIED a", "o: DELETED a")
	_, err := client.List(t.Context(), watchgate.Query{Filter: "true"}, &corev1.ConfigMapList{})
	expectReason(t, err, watchgate.ReasonInvalidQuery)
}

func TestARegistrarsNameIsFreeOnceItEnds(t *testing.T) {
	t.Parallel()
	client := fake.Start(t, nil).Client
	ctx, cancel := context.WithCancel(t.Context())
	client.Registrar(ctx, "a")
	_, err := client.NewRegistrar(t.Context(), "a")
	expectReason(t, err, watchgate.ReasonInvalidConfig)
	cancel()
	_, err = client.NewRegistrar(t.Context(), "a")
	Check(t, err)
}

func TestIfWatchingHoldsOffARemoval(t *testing.T) {
	t.Parallel()
	gateway := fake.Start(t, nil)
	registrar := gateway.Client.Registrar(t.Context(), "test")
	events, removed := registrarLines(t, registrar), make(chan error, 1)
	Check(t, registrar.Add(t.Context(), "x", named("a")))
	ran := registrar.IfWatching("x", func() {
		go func() { removed <- registrar.Remove(t.Context(), "x") }()
		Expect(t, events, "x: SYNCED")
		for range 20 {
			gateway.Set(valued("a", "1"))
			Next(t, events)
		}
	})
	Check(t, Next(t, removed))
	if !ran || registrar.IfWatching("x", func() {}) {
		t.Errorf("it ran before the removal: %t", ran)
	}
}

func TestWaitUntilSeesEachStateAndAbsence(t *testing.T) {
	t.Parallel()
	gateway, seen := fake.Start(t, nil), ""
	got, err := gateway.Client.WaitUntil(t.Context(), named("a"), func(object runtime.Object) bool {
		switch seen += describe(object) + " "; seen {
		case "<nil> ":
			gateway.Set(valued("a", "1"))
		case "<nil> a=1 ":
			gateway.Delete(object)
		case "<nil> a=1 <nil> ":
			gateway.Set(valued("a", "2"))
		default:
			return true
		}
		return false
	})
	if err != nil || describe(got) != "a=2" {
		t.Errorf("got %v, %v after %s", got, err, seen)
	}
}
