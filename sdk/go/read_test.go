package watchgate_test

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"watchgate"
	. "watchgate/internal/testenv"
)

func TestGetAndListPassOverADeadReplica(t *testing.T) {
	t.Parallel()
	cluster, dead := NewCluster(t), StartProxy(t, "")
	client := Connect(t, dead.Address+","+StartGateway(t).Address)
	q := watchgate.Query{Namespace: cluster.Namespace, Name: "a"}
	object := corev1.ConfigMap{Data: map[string]string{"left": "over"}}
	if _, err := client.Get(t.Context(), q, &object); !apierrors.IsNotFound(err) {
		t.Fatalf("got %v", err)
	}
	q.MinResourceVersion = cluster.Create("a", "1").ResourceVersion
	if info, err := client.Get(t.Context(), q, &object); err != nil || info.Stale || describe(&object) != "a=1" || len(object.Data) != 1 {
		t.Fatalf("got %v, %+v, %v", object, info, err)
	}

	var untyped unstructured.UnstructuredList
	untyped.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("ConfigMapList"))
	if _, err := client.List(t.Context(), q, &untyped); err != nil || describeAll(untyped.Items) != "[unstructured a]" || untyped.GetResourceVersion() == "" {
		t.Errorf("got %v, %v", untyped, err)
	}
	var partial metav1.PartialObjectMetadataList
	q.Resource = "cm"
	if _, err := client.List(t.Context(), q, &partial); err != nil || len(partial.Items) != 1 || partial.Items[0].UID != object.UID {
		t.Errorf("got %v, %v", partial, err)
	}

	_, err := client.List(t.Context(), q, &object)
	expectReason(t, err, watchgate.ReasonInvalidQuery)
	_, err = Connect(t, dead.Address).Get(t.Context(), q, &object)
	expectReason(t, err, watchgate.ReasonDisconnected)
}

func TestAnObjectTooBigForOneMessageArrivesWhole(t *testing.T) {
	t.Parallel()
	cluster, client := NewCluster(t), Connect(t, StartGateway(t).Address)
	q := configMaps(cluster)
	events := follow(t, client, q)
	Expect(t, events, "SYNCED")
	relayed, err := client.ListerWatcher(q).WatchWithContext(t.Context(), metav1.ListOptions{})
	Check(t, err)

	// JSON spends six bytes on each of these.
	value := strings.Repeat("\x01", 750_000)
	big, err := cluster.CoreV1().ConfigMaps(cluster.Namespace).Create(t.Context(),
		&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "big"}, Data: map[string]string{"v": value}}, metav1.CreateOptions{})
	Check(t, err)
	defer cluster.Delete("big")
	var got corev1.ConfigMap
	q.Name, q.MinResourceVersion = "big", big.ResourceVersion
	_, err = client.Get(t.Context(), q, &got)
	Check(t, err)
	if got.Data["v"] != value || Next(t, events) != "ADDED big="+value || describe(Next(t, relayed.ResultChan()).Object) != "big="+value {
		t.Error("the object changed on its way")
	}
}
