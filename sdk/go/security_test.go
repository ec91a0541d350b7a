package watchgate_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"watchgate"
	. "watchgate/internal/testenv"
)

func TestTLSWithATokenOrACertificate(t *testing.T) {
	t.Parallel()
	cluster := NewCluster(t)
	gateway := StartGateway(t, "--auth", "kubernetes",
		"--tls-cert", PKI(t, "tls.crt"), "--tls-key", PKI(t, "tls.key"), "--client-ca", PKI(t, "ca.crt"))
	list := func(address string, options ...watchgate.Option) error {
		_, err := Connect(t, address, options...).List(t.Context(), configMaps(cluster), &corev1.ConfigMapList{})
		return err
	}
	ca := watchgate.WithCAFile(PKI(t, "ca.crt"))
	Check(t, list(gateway.Address, ca, watchgate.WithIdentityFiles(PKI(t, "client.crt"), PKI(t, "client.key"))))
	Check(t, list(gateway.Address, ca, watchgate.WithTokenFile(PKI(t, "token"))))
	if err := list(gateway.Address, ca, watchgate.WithToken("wrong")); !apierrors.IsUnauthorized(err) {
		t.Errorf("a wrong token gave %v", err)
	}
	if err := list("https://" + gateway.Address); err == nil || !strings.Contains(err.Error(), "certificate") {
		t.Errorf("an unknown CA gave %v", err)
	}
}

// account makes a service account that may watch the namespace's ConfigMaps, and returns its token.
func account(t *testing.T, cluster *Cluster, name string) []byte {
	ctx, metadata, create := t.Context(), metav1.ObjectMeta{Name: name}, metav1.CreateOptions{}
	accounts := cluster.CoreV1().ServiceAccounts(cluster.Namespace)
	_, err := accounts.Create(ctx, &corev1.ServiceAccount{ObjectMeta: metadata}, create)
	Check(t, err)
	_, err = cluster.RbacV1().RoleBindings(cluster.Namespace).Create(ctx, &rbacv1.RoleBinding{
		ObjectMeta: metadata,
		Subjects:   []rbacv1.Subject{{Kind: "ServiceAccount", Name: name}},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"},
	}, create)
	Check(t, err)
	issued, err := accounts.CreateToken(ctx, name, &authenticationv1.TokenRequest{}, create)
	Check(t, err)
	return []byte(issued.Status.Token + "\n")
}

func TestATokenIsReloadedAndARevokedRightEndsEverything(t *testing.T) {
	t.Parallel()
	cluster, tokenFile := NewCluster(t), filepath.Join(t.TempDir(), "token")
	first, second := account(t, cluster, "first"), account(t, cluster, "second")
	Check(t, os.WriteFile(tokenFile, first, 0o600))
	gateway := StartGateway(t, "--auth", "kubernetes", "--auth-recheck", "1s")
	client := Connect(t, gateway.Address, watchgate.WithTokenFile(tokenFile))
	events := follow(t, client, configMaps(cluster))
	Expect(t, events, "SYNCED")

	Check(t, os.WriteFile(tokenFile, second, 0o600))
	Check(t, cluster.CoreV1().ServiceAccounts(cluster.Namespace).Delete(t.Context(), "first", metav1.DeleteOptions{}))
	Expect(t, events, "STALE UNAUTHENTICATED")
	if line := Next(t, events); !strings.HasPrefix(line, "LIVE") {
		t.Fatalf("got %q", line)
	}

	registrar, tracker := client.Registrar(t.Context(), "test"), client.Tracker(t.Context(), 0)
	registered, tracked := registrarLines(t, registrar), trackerLines(t, tracker)
	Check(t, registrar.Add(t.Context(), "x", configMaps(cluster)))
	Check(t, tracker.Track(t.Context(), watchgate.Observer{Namespace: cluster.Namespace, Name: "o"}, named("a")))
	Expect(t, registered, "x: SYNCED")
	Expect(t, tracked, "o: CATCH_UP a")
	Check(t, cluster.RbacV1().RoleBindings(cluster.Namespace).Delete(t.Context(), "second", metav1.DeleteOptions{}))
	Expect(t, events, "ERROR FORBIDDEN")
	Expect(t, registered, "x: ERROR FORBIDDEN")
	Expect(t, tracked, "o: ERROR a FORBIDDEN")

	anonymous := Connect(t, gateway.Address).Tracker(t.Context(), 0)
	expectReason(t, anonymous.Track(t.Context(), watchgate.Observer{Name: "o"}, named("a")), watchgate.ReasonUnauthenticated)
	expectReason(t, anonymous.Err(), watchgate.ReasonUnauthenticated)
}

func TestAWatchOutlastsAHalfWrittenTokenFile(t *testing.T) {
	t.Parallel()
	cluster, tokenFile := NewCluster(t), filepath.Join(t.TempDir(), "token")
	Check(t, os.WriteFile(tokenFile, []byte("old"), 0o600))
	client := Connect(t, StartGateway(t).Address, watchgate.WithTokenFile(tokenFile))
	Check(t, os.WriteFile(tokenFile, nil, 0o600))
	events := follow(t, client, configMaps(cluster))
	Expect(t, events, "PENDING DISCONNECTED")
	Check(t, os.WriteFile(tokenFile, []byte("new"), 0o600))
	Expect(t, events, "LIVE LOADED", "SYNCED")
}
