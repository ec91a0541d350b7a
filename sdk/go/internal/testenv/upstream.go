package testenv

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"testing"
	"time"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// KubeconfigThrough writes a kubeconfig for a proxy to the test cluster, and returns its path. The
// proxy delays each piece of a watch, and fails the requests for which allow, if any, returns false.
func KubeconfigThrough(t *testing.T, delay time.Duration, allow func(*http.Request) bool) string {
	t.Helper()
	config := AdminConfig(t)
	// Over HTTP/1.1, a watch that ends closes its connection.
	config.NextProtos = []string{"http/1.1"}
	transport, err := rest.TransportFor(config)
	Check(t, err)
	target, err := url.Parse(config.Host)
	Check(t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport, proxy.FlushInterval, proxy.ErrorLog = transport, -1, log.New(io.Discard, "", 0)
	proxy.ModifyResponse = func(response *http.Response) error {
		if response.Request.URL.Query().Has("watch") {
			response.Body = watchBody{response.Body, func() bool {
				time.Sleep(delay)
				return allow == nil || allow(response.Request)
			}}
		}
		return nil
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if allow == nil || allow(request) {
			request.Header.Del("Authorization")
			proxy.ServeHTTP(w, request)
		} else {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
		utilnet.CloseIdleConnectionsFor(transport)
	})
	path := filepath.Join(t.TempDir(), "kubeconfig")
	Check(t, clientcmd.WriteToFile(clientcmdapi.Config{
		CurrentContext: "proxy",
		Contexts:       map[string]*clientcmdapi.Context{"proxy": {Cluster: "proxy", AuthInfo: "proxy"}},
		Clusters:       map[string]*clientcmdapi.Cluster{"proxy": {Server: server.URL}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"proxy": {}},
	}, path))
	return path
}

type watchBody struct {
	io.ReadCloser
	pass func() bool
}

func (b watchBody) Read(buffer []byte) (int, error) {
	n, err := b.ReadCloser.Read(buffer)
	if !b.pass() {
		return 0, io.ErrUnexpectedEOF
	}
	return n, err
}
