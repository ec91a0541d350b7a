package watchgate_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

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

func TestCredentialsComeFromARESTConfig(t *testing.T) {
	t.Parallel()
	cluster := NewCluster(t)
	gateway := StartGateway(t, "--auth", "kubernetes",
		"--tls-cert", PKI(t, "tls.crt"), "--tls-key", PKI(t, "tls.key"), "--client-ca", PKI(t, "ca.crt"))
	// The plugin's first token is rejected, so it has to run again.
	plugin := &clientcmdapi.ExecConfig{
		APIVersion: "client.authentication.k8s.io/v1", InteractiveMode: clientcmdapi.NeverExecInteractiveMode, Command: "sh",
		Args: []string{"-c", `token=wrong; test -e "$0" && token=$(cat "$1"); touch "$0"
			echo '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "'$token'"}}'`,
			filepath.Join(t.TempDir(), "ran"), PKI(t, "token")},
	}
	for name, config := range map[string]*rest.Config{
		"token file":  {BearerTokenFile: PKI(t, "token")},
		"certificate": {TLSClientConfig: rest.TLSClientConfig{CertFile: PKI(t, "client.crt"), KeyFile: PKI(t, "client.key")}},
		"plugin":      {ExecProvider: plugin},
	} {
		client := Connect(t, gateway.Address, watchgate.WithCAFile(PKI(t, "ca.crt")), watchgate.WithRESTConfig(config))
		if _, err := client.List(t.Context(), configMaps(cluster), &corev1.ConfigMapList{}); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
	certificate := &rest.Config{TLSClientConfig: rest.TLSClientConfig{CertFile: PKI(t, "client.crt"), KeyFile: PKI(t, "client.key")}}
	explicit := Connect(t, gateway.Address, watchgate.WithCAFile(PKI(t, "ca.crt")), watchgate.WithToken("wrong"), watchgate.WithRESTConfig(certificate))
	_, err := explicit.List(t.Context(), configMaps(cluster), &corev1.ConfigMapList{})
	expectReason(t, err, watchgate.ReasonUnauthenticated)
	for _, config := range []*rest.Config{nil, {Impersonate: rest.ImpersonationConfig{UserName: "a"}}, {Username: "a", Password: "b"}} {
		_, err := watchgate.New(gateway.Address, watchgate.WithRESTConfig(config))
		expectReason(t, err, watchgate.ReasonInvalidConfig)
	}
}

// account makes a service account that may watch the namespace's ConfigMaps, and returns its token.
func account(cluster *Cluster, name string) []byte {
	cluster.Grant(name)
	return []byte(cluster.Account(name) + "\n")
}

func TestATokenIsReloadedAndARevokedRightEndsEverything(t *testing.T) {
	t.Parallel()
	cluster, tokenFile := NewCluster(t), filepath.Join(t.TempDir(), "token")
	first, second := account(cluster, "first"), account(cluster, "second")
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
	cluster.Revoke("second")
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
