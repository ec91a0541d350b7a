package watchgate

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

const (
	// The gateway sends something every 15 seconds.
	heartbeatTimeout = 25 * time.Second
	// The most that a stream which nobody reads can buffer.
	streamWindow     = 1 << 20
	connectionWindow = 16 << 20
)

var errClosed = errors.New("the watchgate client is closed")

// transport is the connection to a gateway, and its replacement when it fails.
type transport struct {
	targets          []target
	security         security
	heartbeatTimeout time.Duration
	// firstAddress spreads clients over the addresses of a DNS name.
	firstAddress int
	lifetime     context.Context
	cancel       context.CancelFunc

	mu sync.Mutex
	// generation is how many connections came before the current one.
	generation int
	current    *connection
}

// connection is closed once it is neither current nor in use.
type connection struct {
	*grpc.ClientConn
	target target
	calls  int
}

func newTransport(targets []target, s security) *transport {
	t := &transport{targets: targets, security: s, heartbeatTimeout: heartbeatTimeout, firstAddress: rand.IntN(1 << 16)}
	t.lifetime, t.cancel = context.WithCancel(context.Background())
	return t
}

// bind returns a context that also ends when the client is closed.
func (t *transport) bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	unbind := context.AfterFunc(t.lifetime, func() { cancel(errClosed) })
	return ctx, func() {
		unbind()
		cancel(nil)
	}
}

func (t *transport) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.cancel()
	if t.current != nil && t.current.calls == 0 {
		t.current.Close()
	}
	t.current = nil
}

func (t *transport) acquire() (*connection, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.lifetime.Err() != nil {
		return nil, errClosed
	}
	if t.current == nil {
		to := t.targets[t.generation%len(t.targets)]
		conn, err := t.connect(to, t.firstAddress+t.generation/len(t.targets))
		if err != nil {
			// The files were good when the client was made, so they may be in the middle of a rotation.
			return nil, newError(ReasonDisconnected, "cannot reach the gateway at %s: %v", to, err)
		}
		t.current = &connection{ClientConn: conn, target: to}
	}
	t.current.calls++
	return t.current, nil
}

// release ends a call. With failOver, later calls get a new connection, to the next replica; streams
// that still work stay where they are.
func (t *transport) release(c *connection, failOver bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if failOver && t.current == c {
		t.current = nil
		t.generation++
	}
	if c.calls--; c.calls == 0 && t.current != c {
		c.Close()
	}
}

func (t *transport) connect(to target, nth int) (*grpc.ClientConn, error) {
	proof := insecure.NewCredentials()
	if to.tls {
		config, err := t.security.tlsConfig()
		if err != nil {
			return nil, err
		}
		proof = credentials.NewTLS(config)
	}
	return grpc.NewClient("passthrough:///gateway",
		grpc.WithAuthority(to.authority()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return to.dial(ctx, nth) }),
		grpc.WithTransportCredentials(proof),
		grpc.WithInitialWindowSize(streamWindow),
		grpc.WithInitialConnWindowSize(connectionWindow),
	)
}
