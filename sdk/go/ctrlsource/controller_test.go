package ctrlsource_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"watchgate"
	"watchgate/ctrlsource"
	. "watchgate/internal/testenv"
)

func expectHealth(t *testing.T, want watchgate.Reason, checks ...healthz.Checker) {
	t.Helper()
	for _, check := range checks {
		Eventually(t, fmt.Sprintf("the health is %q", want), func() bool {
			err := check(nil)
			return watchgate.ReasonOf(err) == want && (err == nil) == (want == "")
		})
	}
}

func TestTwentyOwnersMakeTwentyChildren(t *testing.T) {
	t.Parallel()
	cluster := NewCluster(t)
	client := Connect(t, StartGateway(t, "--kubeconfig", KubeconfigThrough(t, 20*time.Millisecond, nil)).Address)
	registrar, tracker := client.Registrar(t.Context(), "owners"), client.Tracker(t.Context(), 0)
	secrets := cluster.CoreV1().Secrets(cluster.Namespace)
	var made sync.Map
	settled := make(chan string, 100)
	startController(t, func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
		reads := tracker.Begin(ctrlsource.Observer(request))
		var children corev1.SecretList
		if _, err := reads.List(ctx, watchgate.Query{LabelSelector: "owner=" + request.Name}, &children); err != nil {
			return reconcile.Result{}, err
		}
		if len(children.Items) > 0 {
			if _, again := made.Swap(request.Name, true); !again {
				settled <- request.Name
			}
			return reconcile.Result{}, reads.Finish(ctx)
		}
		child := metav1.ObjectMeta{GenerateName: "child-", Labels: map[string]string{"owner": request.Name}}
		created, err := secrets.Create(ctx, &corev1.Secret{ObjectMeta: child}, metav1.CreateOptions{})
		// Half rely on the tracked read alone. The others run again at once, and need Wrote.
		if err == nil && len(request.Name) > len("owner9") {
			return reconcile.Result{RequeueAfter: time.Nanosecond}, reads.Wrote(created)
		}
		return reconcile.Result{}, errors.Join(err, reads.Finish(ctx))
	}, ctrlsource.Tracker(tracker), ctrlsource.Registrar(registrar, &handler.EnqueueRequestForObject{}))
	Check(t, registrar.Add(t.Context(), "owners", watchgate.Query{Type: &corev1.ConfigMap{}, Namespace: cluster.Namespace}))

	// One at a time, so that a rerun waits behind no other owner while the cache catches up.
	for i := range 20 {
		Expect(t, settled, cluster.Create(fmt.Sprint("owner", i), "1").Name)
	}
	children, err := secrets.List(t.Context(), metav1.ListOptions{})
	if Check(t, err); len(children.Items) != 20 {
		t.Errorf("there are %d children", len(children.Items))
	}
}

func TestAControllerOutlastsRefusals(t *testing.T) {
	t.Parallel()
	cluster, tokenFile := NewCluster(t), filepath.Join(t.TempDir(), "token")
	a, b := cluster.Namespace+"/a", cluster.Namespace+"/b"
	cluster.Create("a", "1")
	Check(t, os.WriteFile(tokenFile, []byte("wrong"), 0o600))
	client := Connect(t, StartGateway(t, "--auth", "kubernetes", "--auth-recheck", "1s").Address, watchgate.WithTokenFile(tokenFile))
	registrar, tracker := client.Registrar(t.Context(), "test"), client.Tracker(t.Context(), 0)
	watched := runController(t, ctrlsource.Registrar(registrar, &handler.EnqueueRequestForObject{}))
	tracked := runController(t, ctrlsource.Tracker(tracker))
	expectHealth(t, watchgate.ReasonUnauthenticated, registrar.Healthz, tracker.Healthz)

	Check(t, os.WriteFile(tokenFile, []byte(cluster.Account("operator")), 0o600))
	q := watchgate.Query{Type: &corev1.ConfigMap{}, Namespace: cluster.Namespace}
	Check(t, registrar.Add(t.Context(), "x", q))
	q.Name = "a"
	Check(t, tracker.Track(t.Context(), watchgate.Observer{Namespace: "shop", Name: "web"}, q))
	expectHealth(t, watchgate.ReasonForbidden, registrar.Healthz, tracker.Healthz)
	cluster.Grant("operator")
	Expect(t, watched, a)
	Expect(t, tracked, "shop/web")
	expectHealth(t, "", registrar.Healthz, tracker.Healthz)

	cluster.Revoke("operator")
	expectHealth(t, watchgate.ReasonForbidden, registrar.Healthz, tracker.Healthz)
	cluster.Delete("a")
	cluster.Create("b", "1")
	cluster.Grant("operator")
	if first, second := Next(t, watched), Next(t, watched); min(first, second) != a || max(first, second) != b {
		t.Errorf("reconciled %s and %s", first, second)
	}
	Expect(t, tracked, "shop/web")
	expectHealth(t, "", registrar.Healthz, tracker.Healthz)

	if err := registrar.Add(t.Context(), "y", watchgate.Query{Resource: "cm", LabelSelector: "a in"}); err == nil || len(registrar.Watched()) != 1 {
		t.Errorf("an invalid query gave %v", err)
	}
}

func TestAGatewayThatIsDownAtStartIsLoggedAndFailsTheSync(t *testing.T) {
	t.Parallel()
	cluster, proxy := NewCluster(t), StartProxy(t, "")
	cluster.Create("a", "1")
	ctx, logged := Logged(t)
	registrar := Connect(t, proxy.Address).Registrar(ctx, "test")
	from, queue := ctrlsource.Registrar(registrar, &handler.EnqueueRequestForObject{}).(source.SyncingSource), recordingQueue{added: make(chan string, 10)}
	Check(t, from.Start(ctx, queue))
	Eventually(t, "the outage is logged", func() bool { return logged("cannot reach the gateway") == 1 })
	expectHealth(t, watchgate.ReasonDisconnected, registrar.Healthz)
	short, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
	defer cancel()
	if err := from.WaitForSync(short); !strings.Contains(fmt.Sprint(err), proxy.Address) {
		t.Errorf("waiting gave %v", err)
	}

	proxy.Route(StartGateway(t).Address)
	Check(t, registrar.Replace(ctx, map[string]watchgate.Query{
		"x":        {Type: &corev1.ConfigMap{}, Namespace: cluster.Namespace},
		"optional": {APIVersion: "absent.test/v1", Kind: "Absent"},
	}))
	long, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	if Check(t, from.WaitForSync(long)); len(queue.added) != 1 {
		t.Errorf("synced with %d requests", len(queue.added))
	}
}
