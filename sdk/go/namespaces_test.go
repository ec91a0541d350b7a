package watchgate_test

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"watchgate"
	. "watchgate/internal/testenv"
)

func setTeam(t *testing.T, cluster *Cluster, team string) {
	patch := fmt.Appendf(nil, `{"metadata":{"labels":{"team":%q}}}`, team)
	_, err := cluster.CoreV1().Namespaces().Patch(t.Context(), cluster.Namespace, types.MergePatchType, patch, metav1.PatchOptions{})
	Check(t, err)
}

func TestANamespaceTakesItsObjectsAwayAndBringsThemBack(t *testing.T) {
	t.Parallel()
	cluster := NewCluster(t)
	cluster.Create("a", "1")
	setTeam(t, cluster, cluster.Namespace)
	gateway := StartGateway(t)
	proxy := StartProxy(t, gateway.Address)
	client := Connect(t, gateway.Address)
	q := watchgate.Query{Type: &corev1.ConfigMap{}, NamespaceSelector: "team=" + cluster.Namespace}
	events, informed := follow(t, client, q), runInformer(t, Connect(t, proxy.Address).ListerWatcher(q), q.Type)
	Expect(t, events, "ADDED a=1", "SYNCED")
	Expect(t, informed, "add a=1")

	tracker := client.Tracker(t.Context(), 0)
	triggers, reads := trackerLines(t, tracker), tracker.Begin(watchgate.Observer{Namespace: "default", Name: "o"})
	var list corev1.ConfigMapList
	if _, err := reads.List(t.Context(), q, &list); err != nil || describeAll(list.Items) != "[a=1]" {
		t.Fatalf("got %v, %v", list.Items, err)
	}

	setTeam(t, cluster, "other")
	Expect(t, events, "DELETED a=1 UNSELECTED")
	Expect(t, informed, "delete a=1")
	expectChange(t, triggers, "o: DELETED a")

	// The informer resumes by a resourceVersion, and no ConfigMap gets a new one.
	proxy.Disconnect()
	setTeam(t, cluster, cluster.Namespace)
	Expect(t, events, "ADDED a=1")
	Expect(t, triggers, "o: ADDED a")
	proxy.Route(gateway.Address)
	Expect(t, informed, "add a=1")
}

func TestAListOfNamespacesAndAnOwner(t *testing.T) {
	t.Parallel()
	shop, web, other := NewCluster(t), NewCluster(t), NewCluster(t)
	owner := shop.Create("owner", "1")
	other.Create("unlisted", "1")
	_, err := web.CoreV1().ConfigMaps(web.Namespace).Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
		Name:            "owned",
		OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "ConfigMap", Name: owner.Name, UID: owner.UID}},
	}}, metav1.CreateOptions{})
	Check(t, err)
	reads := Connect(t, StartGateway(t).Address).Tracker(t.Context(), 0).Begin(watchgate.Observer{Namespace: other.Namespace, Name: "o"})

	q, err := watchgate.Query{}.InNamespaces(shop.Namespace, web.Namespace)
	Check(t, err)
	var list corev1.ConfigMapList
	if _, err := reads.List(t.Context(), q, &list); err != nil || len(list.Items) != 2 {
		t.Fatalf("got %v, %v", list.Items, err)
	}
	q.OwnerUID = owner.UID
	if _, err := reads.List(t.Context(), q, &list); err != nil || describeAll(list.Items) != "[owned=]" {
		t.Fatalf("got %v, %v", list.Items, err)
	}
	for _, bad := range [][]string{nil, {""}, {" "}, {"shop", "*"}, {"shop,web"}} {
		_, err := q.InNamespaces(bad...)
		expectReason(t, err, watchgate.ReasonInvalidQuery)
	}
}

func TestARefusedNamespaceIsLeftOutAndNamed(t *testing.T) {
	t.Parallel()
	open, closed := NewCluster(t), NewCluster(t)
	for _, cluster := range []*Cluster{open, closed} {
		cluster.Create("a", "1")
		setTeam(t, cluster, open.Namespace)
	}
	token, metadata := account(open, "tenant"), metav1.ObjectMeta{Name: open.Namespace}
	_, err := open.RbacV1().ClusterRoles().Create(t.Context(), &rbacv1.ClusterRole{
		ObjectMeta: metadata,
		Rules:      []rbacv1.PolicyRule{{APIGroups: []string{""}, Resources: []string{"namespaces"}, Verbs: []string{"list", "watch"}}},
	}, metav1.CreateOptions{})
	Check(t, err)
	_, err = open.RbacV1().ClusterRoleBindings().Create(t.Context(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: metadata,
		Subjects:   []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: open.Namespace, Name: "tenant"}},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: metadata.Name},
	}, metav1.CreateOptions{})
	Check(t, err)
	gateway := StartGateway(t, "--auth", "kubernetes", "--auth-recheck", "1s")
	client := Connect(t, gateway.Address, watchgate.WithToken(strings.TrimSpace(string(token))))

	var list corev1.ConfigMapList
	var info watchgate.ReadInfo
	Eventually(t, "the permissions apply", func() bool {
		info, err = client.List(t.Context(), watchgate.Query{NamespaceSelector: "team=" + open.Namespace}, &list)
		return err == nil && len(list.Items) == 1
	})
	if info.Stale || !strings.Contains(info.LeftOut, closed.Namespace) {
		t.Errorf("got %+v", info)
	}
}
