package watchgate

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "watchgate/watchgatev1"
)

// The gateway sends its response headers before it loads any data, so they come quickly.
const openTimeout = 10 * time.Second

var errSilent = errors.New("it went silent")

// call is one attempt at an RPC.
type call struct {
	// ctx carries the token, and ends with the attempt.
	ctx              context.Context
	stub             pb.WatchServiceClient
	heartbeatTimeout time.Duration
	// watchdog runs only while an answer is awaited, so a slow reader is not taken for a dead gateway.
	watchdog *time.Timer
	worked   bool
	// dropHeld is [resync.dropHeld], if the call sends fingerprints.
	dropHeld func() bool
}

// withRetry makes attempts until one succeeds, one fails for good or the context ends. After a
// retryable error it calls again, which returns whether to retry.
func (t *transport) withRetry(ctx context.Context, attempt func(*call) error, again func(*failure) bool) error {
	var policy retry
	for {
		began := time.Now()
		worked, err := t.attempt(ctx, attempt)
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case t.lifetime.Err() != nil:
			return errClosed
		}
		f := asFailure(err)
		delay, ok := policy.after(f, time.Since(began), worked)
		if !ok || !again(f) {
			return f
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(delay):
		}
	}
}

func (t *transport) attempt(ctx context.Context, attempt func(*call) error) (worked bool, err error) {
	token, err := t.security.bearer()
	if err != nil {
		// The file was good when the client was made, so it may be in the middle of a rotation.
		return false, newError(ReasonDisconnected, "%v", err)
	}
	if token != "" {
		ctx = metadata.NewOutgoingContext(ctx, metadata.Pairs("authorization", "Bearer "+token))
	} else {
		// Metadata that the caller's context carries for other services must not reach the gateway.
		ctx = metadata.NewOutgoingContext(ctx, nil)
	}
	conn, err := t.acquire()
	if err != nil {
		return false, err
	}
	failOver := false
	defer func() { t.release(conn, failOver) }()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	c := &call{ctx: ctx, stub: pb.NewWatchServiceClient(conn), heartbeatTimeout: t.heartbeatTimeout}
	c.watchdog = time.AfterFunc(openTimeout, func() { cancel(errSilent) })
	defer c.watchdog.Stop()

	if err = attempt(c); err == nil {
		return true, nil
	}
	f, own := ownFailure(err)
	switch {
	case own:
	case errors.Is(context.Cause(ctx), errSilent):
		f = newError(ReasonDisconnected, "lost the gateway at %s: %v", conn.target, errSilent)
	case ctx.Err() != nil:
		return c.worked, err
	case errors.Is(err, io.EOF):
		f = newError(ReasonDisconnected, "lost the gateway at %s: it ended the stream", conn.target)
	default:
		f = fromStatus(err, conn.target)
	}
	// The gateway, or a proxy, may take less than the default 4 MiB.
	if status.Code(err) == codes.ResourceExhausted && c.dropHeld != nil && c.dropHeld() {
		f.retryable = true
	}
	if f.reason == ReasonUnauthenticated && t.security.plugin != nil {
		// If this fails, so does the next attempt, with the cause.
		_, _ = t.security.plugin.token(true)
	}
	// Only a new connection presents a renewed certificate.
	failOver = f.retryable || f.reason == ReasonUnauthenticated
	return c.worked, f
}

// opened waits for the response headers, and returns whether they came. If not, receive returns the cause.
func (c *call) opened(stream grpc.ClientStream) bool {
	headers, _ := stream.Header()
	c.watchdog.Stop()
	return headers != nil
}

// receive returns the next response of a stream.
func receive[R any](c *call, stream grpc.ServerStreamingClient[R]) (*R, error) {
	c.watchdog.Reset(c.heartbeatTimeout)
	defer c.watchdog.Stop()
	response, err := stream.Recv()
	c.worked = c.worked || err == nil
	return response, err
}
