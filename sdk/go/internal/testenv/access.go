package testenv

import (
	"context"
	"os"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"
)

// Account makes a service account without permissions, and returns its token.
func (c *Cluster) Account(name string) string {
	accounts := c.CoreV1().ServiceAccounts(c.Namespace)
	_, err := accounts.Create(c.t.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	Check(c.t, err)
	issued, err := accounts.CreateToken(c.t.Context(), name, &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	Check(c.t, err)
	return issued.Status.Token
}

// AdminToken returns a token that may read everything.
func AdminToken(t *testing.T) string {
	token, err := os.ReadFile(PKI(t, "token"))
	Check(t, err)
	return strings.TrimSpace(string(token))
}

// Grant lets a service account do anything in the namespace.
func (c *Cluster) Grant(name string) {
	_, err := c.RbacV1().RoleBindings(c.Namespace).Create(c.t.Context(), &rbacv1.RoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Subjects:   []rbacv1.Subject{{Kind: "ServiceAccount", Name: name}},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"},
	}, metav1.CreateOptions{})
	Check(c.t, err)
}

// Revoke undoes Grant.
func (c *Cluster) Revoke(name string) {
	Check(c.t, c.RbacV1().RoleBindings(c.Namespace).Delete(c.t.Context(), name, metav1.DeleteOptions{}))
}

// Logged returns the test's context with a logger, and a function that counts a text in its log.
func Logged(t *testing.T) (context.Context, func(text string) int) {
	logger := ktesting.NewLogger(t, ktesting.NewConfig(ktesting.BufferLogs(true), ktesting.Verbosity(0)))
	return klog.NewContext(t.Context(), logger), func(text string) int {
		return strings.Count(logger.GetSink().(ktesting.Underlier).GetBuffer().String(), text)
	}
}
