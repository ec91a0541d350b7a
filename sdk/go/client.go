// Package watchgate is the Go client of Watchgate, a gateway that serves Kubernetes objects from
// shared informers.
//
// A [Client] watches ([Client.Watch], [Client.Events]), reads ([Client.Get], [Client.List]), feeds
// client-go's informers ([Client.ListerWatcher]), runs a changing set of watches
// ([Client.Registrar]) and tracks dependencies ([Client.Tracker]). Its streams reconnect, resume
// and fail over by themselves.
package watchgate

import (
	"sync"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
)

const serviceAccountToken = "/var/run/secrets/kubernetes.io/serviceaccount/token"

// Client talks to a gateway, or to one of several replicas. It is safe for concurrent use.
type Client struct {
	transport  *transport
	scheme     *runtime.Scheme
	registrars *registrars
}

// registrars is those that a client has started. Some may have ended.
type registrars struct {
	sync.Mutex
	started []*Registrar
}

// Option is a setting for [New].
type Option func(*settings)

type settings struct {
	security
	scheme                  *runtime.Scheme
	restConfig              *rest.Config
	hasRESTConfig, hasToken bool
}

// New makes a client, which connects on first use. Addresses are separated by commas, and each is
// HOST[:PORT], http://HOST[:PORT], https://HOST[:PORT] or unix:PATH. A bare one uses TLS if a CA
// or an identity is given.
func New(addresses string, options ...Option) (*Client, error) {
	s := settings{scheme: scheme.Scheme}
	for _, option := range options {
		option(&s)
	}
	if s.hasRESTConfig {
		if err := s.takeCredentials(s.restConfig); err != nil {
			return nil, newError(ReasonInvalidConfig, "cannot use the credentials of the rest.Config: %v", err)
		}
	}
	targets, err := parseTargets(addresses, s.wantsTLS())
	if err != nil {
		return nil, err
	}
	if err := s.check(targets); err != nil {
		return nil, err
	}
	return &Client{transport: newTransport(targets, s.security), scheme: s.scheme, registrars: &registrars{}}, nil
}

// Close ends all that the client runs, as if its contexts were cancelled.
func (c *Client) Close() {
	c.transport.close()
}

// WithScheme says which kind each Go type is. The default knows Kubernetes' built-in types.
func WithScheme(scheme *runtime.Scheme) Option {
	return func(s *settings) { s.scheme = scheme }
}

// WithCAFile trusts the certificates in a PEM file instead of the system's. The file is read for
// each connection.
func WithCAFile(path string) Option {
	return func(s *settings) { s.caFile = path }
}

// WithIdentityFiles presents a client certificate. The PEM files are read for each connection.
func WithIdentityFiles(certificate, key string) Option {
	return func(s *settings) { s.certFile, s.keyFile = certificate, key }
}

// WithToken presents a Kubernetes bearer token.
func WithToken(token string) Option {
	return func(s *settings) { s.token, s.tokenFile, s.hasToken = token, "", true }
}

// WithTokenFile presents the bearer token in a file, which is read for each call.
func WithTokenFile(path string) Option {
	return func(s *settings) { s.token, s.tokenFile, s.hasToken = "", path, true }
}

// WithServiceAccount presents the token that Kubernetes mounts into a pod.
func WithServiceAccount() Option {
	return WithTokenFile(serviceAccountToken)
}

// AllowPlaintextToken lets a token leave this machine without TLS, as under a service mesh.
func AllowPlaintextToken() Option {
	return func(s *settings) { s.allowPlaintextToken = true }
}
