package watchgate

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	pb "watchgate/watchgatev1"
)

// The gateway answers a streaming call before it looks for any data.
const openLimit = 10 * time.Second

var errSilent = errors.New("it went silent")

// call is one attempt at an RPC.
type call struct {
	// ctx carries the token, and ends with the attempt.
	ctx     context.Context
	stub    pb.WatchServiceClient
	silence time.Duration
	// watchdog runs only while an answer is awaited, so a slow reader is not taken for a dead gateway.
	watchdog *time.Timer
	worked   bool
}

// persist makes attempts until one succeeds, one fails for good or the context ends. After trouble
// that may pass it asks again whether to go on.
func (t *transport) persist(ctx context.Context, attempt func(*call) error, again func(*failure) bool) error {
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
		// The file was good when the client was made, so it may be half rotated.
		return false, newError(ReasonDisconnected, "%v", err)
	}
	if token != "" {
		ctx = metadata.NewOutgoingContext(ctx, metadata.Pairs("authorization", "Bearer "+token))
	} else {
		// What the caller's context holds for other services is not for the gateway.
		ctx = metadata.NewOutgoingContext(ctx, nil)
	}
	conn, err := t.acquire()
	if err != nil {
		return false, err
	}
	moveOn := false
	defer func() { t.release(conn, moveOn) }()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	c := &call{ctx: ctx, stub: pb.NewWatchServiceClient(conn), silence: t.silence}
	c.watchdog = time.AfterFunc(openLimit, func() { cancel(errSilent) })
	defer c.watchdog.Stop()

	if err = attempt(c); err == nil {
		return true, nil
	}
	f, own := errors.AsType[*failure](err)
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
	// Only a new connection presents a renewed certificate.
	moveOn = f.passing || f.reason == ReasonUnauthenticated
	return c.worked, f
}

// opened waits for the gateway to take a streaming call. If it does not, receive says why.
func (c *call) opened(stream grpc.ClientStream) {
	_, _ = stream.Header()
	c.watchdog.Stop()
}

// receive returns the next response of a stream.
func receive[R any](c *call, stream grpc.ServerStreamingClient[R]) (*R, error) {
	c.watchdog.Reset(c.silence)
	defer c.watchdog.Stop()
	response, err := stream.Recv()
	c.worked = c.worked || err == nil
	return response, err
}
