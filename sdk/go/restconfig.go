package watchgate

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"

	"k8s.io/client-go/rest"
	kubetransport "k8s.io/client-go/transport"
)

// WithRESTConfig presents the token, credential plugin or client certificate of a kubeconfig or of
// the pod, unless another option gives a token or a certificate. The gateway could pass such a token
// on to the apiserver, so give it only to one that you trust.
//
// The config's server and CA are the apiserver's, and are not used. Impersonation and passwords are errors.
func WithRESTConfig(config *rest.Config) Option {
	return func(s *settings) { s.restConfig, s.hasRESTConfig = config, true }
}

// takeCredentials takes nothing if another option gave a token or a certificate: the two kinds could
// name different users.
func (s *settings) takeCredentials(config *rest.Config) error {
	if config == nil {
		return errors.New("it is nil")
	}
	if s.hasToken || s.certFile != "" || s.keyFile != "" {
		return nil
	}
	if as := config.Impersonate; as.UserName != "" || as.UID != "" || len(as.Groups)+len(as.Extra) > 0 {
		return errors.New("it impersonates a user, which a gateway does not support")
	}
	wrapped, err := config.TransportConfig()
	if err != nil {
		return err
	}
	apiserver, err := kubetransport.TLSConfigFor(wrapped)
	if err != nil {
		return err
	}
	if apiserver != nil && apiserver.GetClientCertificate != nil {
		// For a plugin, only running it tells whether it gives a certificate.
		certificate, err := apiserver.GetClientCertificate(&tls.CertificateRequestInfo{})
		if err != nil {
			return err
		}
		if certificate != nil && len(certificate.Certificate) > 0 {
			s.apiserverTLS = apiserver
		}
	}
	switch {
	case wrapped.HasBasicAuth():
		return errors.New("it has a password, which a gateway does not take")
	case wrapped.HasTokenAuth():
		s.token, s.tokenFile = wrapped.BearerToken, wrapped.BearerTokenFile
	case wrapped.WrapTransport != nil:
		s.plugin = &plugin{host: config.Host, transport: wrapped.WrapTransport(echo{})}
	}
	return nil
}

// plugin is a credential plugin. client-go offers one only as a wrapper of an HTTP transport, so it
// wraps one that sends nothing.
type plugin struct {
	host      string
	transport http.RoundTripper
}

const rejectedHeader = "Watchgate-Rejected"

// token returns the present token. If that was rejected, the plugin sees a 401 and gets another.
func (p *plugin) token(rejected bool) (string, error) {
	request, err := http.NewRequest(http.MethodGet, p.host, nil)
	if err != nil {
		return "", err
	}
	if rejected {
		request.Header.Set(rejectedHeader, "true")
	}
	response, err := p.transport.RoundTrip(request)
	if err != nil {
		return "", fmt.Errorf("cannot get a token from the credential plugin: %w", err)
	}
	defer response.Body.Close()
	return response.Header.Get("Authorization"), nil
}

// echo answers a request with its own headers.
type echo struct{}

func (echo) RoundTrip(request *http.Request) (*http.Response, error) {
	response := &http.Response{StatusCode: http.StatusOK, Header: request.Header, Body: http.NoBody, Request: request}
	if request.Header.Get(rejectedHeader) != "" {
		response.StatusCode = http.StatusUnauthorized
	}
	return response, nil
}
