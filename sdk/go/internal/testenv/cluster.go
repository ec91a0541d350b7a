// Package testenv gives tests the cluster that with-cluster runs, and gateways of their own.
package testenv

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// Timeout is how long a test waits for something that must happen.
const Timeout = time.Minute

// Cluster is a new namespace in the real cluster.
type Cluster struct {
	*kubernetes.Clientset
	Dynamic   dynamic.Interface
	Namespace string
	t         *testing.T
}

// AdminConfig connects to the cluster as its administrator.
func AdminConfig(t *testing.T) *rest.Config {
	t.Helper()
	config, err := clientcmd.BuildConfigFromFlags("", variable(t, "WATCHGATE_TEST_KUBECONFIG"))
	Check(t, err)
	// A dialer of its own keeps client-go from sharing the connection with other tests.
	config.QPS, config.Dial = -1, (&net.Dialer{}).DialContext
	Check(t, rest.LoadTLSFiles(config))
	config.CAFile, config.CertFile, config.KeyFile = "", "", ""
	return config
}

// NewCluster makes a namespace for one test.
func NewCluster(t *testing.T) *Cluster {
	t.Helper()
	config := AdminConfig(t)
	connection, err := rest.HTTPClientFor(config)
	Check(t, err)
	t.Cleanup(func() { utilnet.CloseIdleConnectionsFor(connection.Transport) })

	c := &Cluster{t: t}
	c.Clientset, err = kubernetes.NewForConfigAndClient(config, connection)
	Check(t, err)
	c.Dynamic, err = dynamic.NewForConfigAndClient(config, connection)
	Check(t, err)
	namespace, err := c.CoreV1().Namespaces().Create(t.Context(),
		&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "go-"}}, metav1.CreateOptions{})
	Check(t, err)
	c.Namespace = namespace.Name
	return c
}

// KubeconfigWith writes a kubeconfig for the test cluster that has only this token, and returns its path.
func KubeconfigWith(t *testing.T, token string) string {
	t.Helper()
	config, err := clientcmd.LoadFromFile(variable(t, "WATCHGATE_TEST_KUBECONFIG"))
	Check(t, err)
	Check(t, clientcmd.ResolveLocalPaths(config))
	for name := range config.AuthInfos {
		config.AuthInfos[name] = &clientcmdapi.AuthInfo{Token: token}
	}
	path := filepath.Join(t.TempDir(), "kubeconfig")
	Check(t, clientcmd.WriteToFile(*config, path))
	return path
}

// Create makes a ConfigMap with a value under the key and the label "v".
func (c *Cluster) Create(name, value string) *corev1.ConfigMap {
	c.t.Helper()
	created, err := c.CoreV1().ConfigMaps(c.Namespace).Create(c.t.Context(), configMap(name, value), metav1.CreateOptions{})
	Check(c.t, err)
	return created
}

// Update gives a ConfigMap another value.
func (c *Cluster) Update(name, value string) *corev1.ConfigMap {
	c.t.Helper()
	updated, err := c.CoreV1().ConfigMaps(c.Namespace).Update(c.t.Context(), configMap(name, value), metav1.UpdateOptions{})
	Check(c.t, err)
	return updated
}

// Delete removes a ConfigMap.
func (c *Cluster) Delete(name string) {
	c.t.Helper()
	Check(c.t, c.CoreV1().ConfigMaps(c.Namespace).Delete(c.t.Context(), name, metav1.DeleteOptions{}))
}

func configMap(name, value string) *corev1.ConfigMap {
	return &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"v": value}},
		Data:       map[string]string{"v": value},
	}
}

// PKI returns the path of one of the cluster's certificates, keys or tokens.
func PKI(t *testing.T, name string) string {
	return filepath.Join(variable(t, "WATCHGATE_TEST_PKI"), name)
}

func variable(t *testing.T, name string) string {
	t.Helper()
	value := os.Getenv(name)
	if value == "" {
		t.Fatalf("%s is not set: run the tests under with-cluster", name)
	}
	return value
}

// Check ends the test on an error.
func Check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually waits until a condition holds.
func Eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	condition := func(context.Context) (bool, error) { return holds(), nil }
	if wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, Timeout, true, condition) != nil {
		t.Fatalf("timed out waiting until %s", what)
	}
}

// Next returns the next value of a channel, which must not close.
func Next[T any](t *testing.T, values <-chan T) T {
	t.Helper()
	select {
	case value, open := <-values:
		if open {
			return value
		}
		t.Fatal("the channel closed")
	case <-time.After(Timeout):
		t.Fatal("timed out waiting on a channel")
	}
	panic("unreachable")
}

// Expect checks the next values of a channel.
func Expect(t *testing.T, values <-chan string, expected ...string) {
	t.Helper()
	for i, want := range expected {
		if got := Next(t, values); got != want {
			t.Fatalf("got %q after %q, want %q", got, expected[:i], want)
		}
	}
}
