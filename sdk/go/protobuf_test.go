package watchgate_test

import (
	"bytes"
	"reflect"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"watchgate"
	. "watchgate/internal/testenv"
)

func TestBuiltInTypesComeAsProtobufAndEqualThoseFromJSON(t *testing.T) {
	t.Parallel()
	cluster, ctx := NewCluster(t), t.Context()
	const secretBytes = 900 << 10
	name, labels := metav1.ObjectMeta{Name: "a"}, map[string]string{"app": "a"}
	_, err := cluster.CoreV1().Secrets(cluster.Namespace).Create(ctx,
		&corev1.Secret{ObjectMeta: name, Data: map[string][]byte{"key": bytes.Repeat([]byte{0xff}, secretBytes), "empty": {}}}, metav1.CreateOptions{})
	Check(t, err)
	container := corev1.Container{Name: "a", Image: "a", Resources: corev1.ResourceRequirements{Limits: corev1.ResourceList{"cpu": resource.MustParse("1500m")}}}
	_, err = cluster.AppsV1().Deployments(cluster.Namespace).Create(ctx, &appsv1.Deployment{ObjectMeta: name, Spec: appsv1.DeploymentSpec{
		Selector: &metav1.LabelSelector{MatchLabels: labels},
		Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: corev1.PodSpec{Containers: []corev1.Container{container}}},
	}}, metav1.CreateOptions{})
	Check(t, err)
	proxy := StartProxy(t, StartGateway(t).Address)
	client := Connect(t, proxy.Address)

	for _, c := range []struct {
		query watchgate.Query
		list  runtime.Object
	}{
		{watchgate.Query{Type: &corev1.Secret{}, Namespace: cluster.Namespace, Name: "a"}, &corev1.SecretList{}},
		{watchgate.Query{Type: &appsv1.Deployment{}, Namespace: cluster.Namespace, Name: "a"}, &appsv1.DeploymentList{}},
		{watchgate.Query{Type: &corev1.Service{}, Namespace: "default", Name: "kubernetes"}, &corev1.ServiceList{}},
		{watchgate.Query{Type: &rbacv1.ClusterRole{}, Name: "cluster-admin"}, &rbacv1.ClusterRoleList{}},
	} {
		fromJSON := c.query.Type.DeepCopyObject()
		_, err := client.Get(ctx, c.query, fromJSON)
		Check(t, err)

		before := proxy.Received.Load()
		_, err = client.List(ctx, c.query, c.list)
		Check(t, err)
		objects, err := meta.ExtractList(c.list)
		Check(t, err)
		watched, err := client.WaitUntil(ctx, c.query, func(object runtime.Object) bool { return object != nil })
		Check(t, err)
		if !reflect.DeepEqual(append(objects, watched), []runtime.Object{fromJSON, fromJSON}) {
			t.Errorf("the %T differs from its JSON", fromJSON)
		}
		// In JSON, base64 makes the Secret a third larger.
		if received := proxy.Received.Load() - before; received > 2*secretBytes*11/10 {
			t.Errorf("the %T took %d bytes", fromJSON, received)
		}
	}

	_, err = client.List(ctx, watchgate.Query{Resource: "secrets", Namespace: cluster.Namespace}, &corev1.PodList{})
	expectReason(t, err, watchgate.ReasonUndecodable)
}
