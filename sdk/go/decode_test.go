package watchgate_test

import (
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"watchgate"
	. "watchgate/internal/testenv"
	"watchgate/internal/widget"
)

func TestOneBadObjectLeavesTheOtherNine(t *testing.T) {
	t.Parallel()
	cluster := NewCluster(t)
	widgets := cluster.DefineWidgets()
	widgets.Apply(cluster.Namespace, "bad", "big")
	for i := range 9 {
		widgets.Apply(cluster.Namespace, fmt.Sprint("w", i), int64(i))
	}
	client, q := Connect(t, StartGateway(t).Address, watchgate.WithScheme(widgets.Scheme)), watchgate.Query{Type: &widget.Widget{}}

	var list widget.WidgetList
	_, err := client.List(t.Context(), q, &list)
	if expectReason(t, err, watchgate.ReasonUndecodable); len(list.Items) != 9 || !strings.Contains(err.Error(), "/bad") {
		t.Errorf("listed %d, with %v", len(list.Items), err)
	}

	w, err := client.Watch(t.Context(), q)
	Check(t, err)
	counts := map[watch.EventType]int{}
	for range 10 {
		counts[Next(t, w.ResultChan()).Type]++
	}
	if w.Stop(); counts[watch.Added] != 9 || counts[watch.Error] != 1 {
		t.Errorf("watched %v", counts)
	}

	ctx, logged := Logged(t)
	informer := cache.NewSharedIndexInformer(client.ListerWatcher(q), &widget.Widget{}, 0, nil)
	var running wait.Group
	running.StartWithContext(ctx, informer.RunWithContext)
	t.Cleanup(running.Wait)
	Eventually(t, "the informer syncs", informer.HasSynced)
	if held := informer.GetStore().ListKeys(); len(held) != 9 || logged("/bad") != 1 {
		t.Errorf("the informer has %v, and logged %d errors", held, logged("/bad"))
	}
	widgets.Apply(cluster.Namespace, "w0", "big")
	Check(t, cluster.Dynamic.Resource(widgets.Resource).Namespace(cluster.Namespace).Delete(ctx, "w0", metav1.DeleteOptions{}))
	Eventually(t, "an object that went bad is deleted", func() bool { return len(informer.GetStore().ListKeys()) == 8 })
}
