package watchgate

import (
	"cmp"
	"context"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	defaultPort = "7443"
	dialTimeout = 3 * time.Second
)

// target is one address of a gateway: a socket's path, or else a host and port.
type target struct {
	path       string
	host, port string
	tls        bool
}

func parseTargets(addresses string, bareIsTLS bool) ([]target, error) {
	invalid := func(text string) error {
		return newError(ReasonInvalidConfig, "%q is not a gateway address: use HOST:PORT or unix:PATH", text)
	}
	var targets []target
	for text := range strings.SplitSeq(addresses, ",") {
		if text = strings.TrimSpace(text); text == "" {
			continue
		}
		t, ok := parseTarget(text, bareIsTLS)
		if !ok {
			return nil, invalid(text)
		}
		targets = append(targets, t)
	}
	if len(targets) == 0 {
		return nil, invalid(addresses)
	}
	return targets, nil
}

func parseTarget(text string, tls bool) (target, bool) {
	if path, ok := strings.CutPrefix(text, "unix:"); ok {
		path = strings.TrimPrefix(path, "//")
		return target{path: path}, path != ""
	}
	if rest, ok := strings.CutPrefix(text, "https://"); ok {
		text, tls = rest, true
	} else if rest, ok := strings.CutPrefix(text, "http://"); ok {
		text, tls = rest, false
	}
	text = strings.TrimRight(strings.TrimPrefix(text, "dns:///"), "/")
	parsed, err := url.Parse("//" + text)
	if err != nil || text == "" || parsed.Host != text {
		return target{}, false
	}
	t := target{host: cmp.Or(parsed.Hostname(), "localhost"), port: cmp.Or(parsed.Port(), defaultPort), tls: tls}
	_, err = strconv.ParseUint(t.port, 10, 16)
	return t, err == nil
}

func (t target) String() string {
	if t.path != "" {
		return "unix:" + t.path
	}
	return t.authority()
}

func (t target) authority() string {
	if t.path != "" {
		return "localhost"
	}
	return net.JoinHostPort(t.host, t.port)
}

// local reports whether traffic stays on this machine.
func (t target) local() bool {
	return t.path != "" || strings.EqualFold(t.host, "localhost") || net.ParseIP(t.host).IsLoopback()
}

// dial connects. Of a name's addresses it tries the nth first.
func (t target) dial(ctx context.Context, nth int) (net.Conn, error) {
	dialer := net.Dialer{Timeout: dialTimeout}
	if t.path != "" {
		return dialer.DialContext(ctx, "unix", t.path)
	}
	hosts, err := net.DefaultResolver.LookupHost(ctx, t.host)
	// DNS shuffles its answers, so they are sorted for round-robin.
	slices.Sort(hosts)
	for i := range hosts {
		var conn net.Conn
		if conn, err = dialer.DialContext(ctx, "tcp", net.JoinHostPort(hosts[(nth+i)%len(hosts)], t.port)); err == nil {
			return conn, nil
		}
	}
	return nil, err
}
