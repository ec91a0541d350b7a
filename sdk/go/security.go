package watchgate

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"strings"
)

// security is how a client and a gateway prove who they are.
type security struct {
	caFile, certFile, keyFile string
	token, tokenFile          string
	allowPlaintextToken       bool
	// apiserverTLS, for its client certificate, and plugin come from a rest.Config.
	apiserverTLS *tls.Config
	plugin       *plugin
}

func (s security) wantsTLS() bool {
	return s.caFile != "" || s.certFile != "" || s.keyFile != "" || s.apiserverTLS != nil
}

// check finds now what would fail every call later.
func (s security) check(targets []target) error {
	if _, err := s.tlsConfig(); err != nil {
		return newError(ReasonInvalidConfig, "%v", err)
	}
	token, err := s.bearer()
	if err != nil {
		return newError(ReasonInvalidConfig, "%v", err)
	}
	for _, t := range targets {
		if (token != "" || s.plugin != nil) && !t.tls && !t.local() && !s.allowPlaintextToken {
			return newError(ReasonInvalidConfig,
				"the token would travel to %s in plaintext: use https://, WithCAFile or AllowPlaintextToken", t)
		}
	}
	return nil
}

func (s security) tlsConfig() (*tls.Config, error) {
	config := &tls.Config{}
	if s.apiserverTLS != nil {
		config.GetClientCertificate = s.apiserverTLS.GetClientCertificate
	}
	if s.caFile != "" {
		pem, err := os.ReadFile(s.caFile)
		if err != nil {
			return nil, fmt.Errorf("cannot read the CA: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("the CA file %q has no PEM certificate", s.caFile)
		}
	}
	if s.certFile != "" || s.keyFile != "" {
		identity, err := tls.LoadX509KeyPair(s.certFile, s.keyFile)
		if err != nil {
			return nil, fmt.Errorf("cannot load the certificate %q with the key %q: %w", s.certFile, s.keyFile, err)
		}
		config.Certificates = []tls.Certificate{identity}
	}
	return config, nil
}

// bearer returns the present token, which is empty if none is configured.
func (s security) bearer() (string, error) {
	token := bareToken(s.token)
	if s.plugin != nil {
		header, err := s.plugin.token(false)
		if err != nil {
			return "", err
		}
		token = bareToken(header)
	} else if s.tokenFile != "" {
		text, err := os.ReadFile(s.tokenFile)
		if err != nil {
			return "", fmt.Errorf("cannot read the token: %w", err)
		}
		if token = bareToken(string(text)); token == "" {
			return "", fmt.Errorf("the token file %q is empty", s.tokenFile)
		}
	}
	if strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return "", errors.New("the token is not one word of ASCII")
	}
	return token, nil
}

// bareToken removes what editors and copied headers leave around a token.
func bareToken(text string) string {
	return strings.TrimPrefix(strings.TrimSpace(strings.TrimPrefix(text, "\ufeff")), "Bearer ")
}
