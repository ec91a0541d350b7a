package watchgate

import (
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	pb "watchgate/watchgatev1"
)

const (
	// Callers wait once this many requests are unanswered.
	maxInFlight = 1024
	// With this many unread events, the stream is read only while a caller waits for an Ack. That
	// caller may be the goroutine that reads the events, so not reading would deadlock.
	softBacklogLimit = 64
	// With this many unread events, waiting callers get an error and the stream is not read.
	hardBacklogLimit = 1 << 16
)

// handler is the client-side state of a Track or ReplaceWatches stream: the references or watches
// that the gateway has acknowledged. It does no I/O, and is called only under its bidiStream's lock.
type handler[Request, Response any] interface {
	// restore returns the commands that register the acknowledged state again after a reconnect.
	restore() []*command[Request]
	receive(response *Response, acknowledge func(*pb.Ack))
	// dropHeld is [resync.dropHeld] for every watch.
	dropHeld() bool
	disconnected(*failure)
	failed(*failure)
	// backlog is the number of unread events, for backpressure.
	backlog() int
}

// rejections are the items of a request that the gateway rejected, by their position in it.
type rejections map[int]error

type command[Request any] struct {
	request *Request
	// apply updates the handler when the Ack arrives.
	apply func(rejections)
	// subject is what a caller's command changes: an observer, or nil for a registrar's entries.
	subject any
	// answer is nil for a command that restores or retries, which has no caller.
	answer chan error
	// awaited is set while a caller waits for the answer.
	awaited bool
}

// bidiStream is a bidirectional stream that reconnects. The gateway answers each request with an
// Ack. After a reconnect it sends the handler's state again, then the requests that had no Ack.
type bidiStream[Request, Response any] struct {
	handler handler[Request, Response]
	// slots is a semaphore that bounds the callers' commands in flight.
	slots chan struct{}
	ended chan struct{}
	// pinned is held for reading to keep callers from queueing commands. It is taken before the lock.
	pinned sync.RWMutex

	sync.Mutex
	changed sync.Cond
	// inFlight is the commands without an Ack, oldest first. The first sent of them
	// have been written to the current connection.
	inFlight []*command[Request]
	sent     int
	awaited  int
	// changing counts the callers' commands in flight, by subject.
	changing map[any]int
	// retrying is set if a refusal of the whole stream does not end it.
	retrying bool
	// down is why the stream is not connected, and err why it has ended.
	down, err error
}

type opener[Request, Response any] func(pb.WatchServiceClient, context.Context, ...grpc.CallOption) (grpc.BidiStreamingClient[Request, Response], error)

func startBidiStream[Request, Response any](ctx context.Context, t *transport, p handler[Request, Response], open opener[Request, Response]) *bidiStream[Request, Response] {
	c := &bidiStream[Request, Response]{
		handler: p, slots: make(chan struct{}, maxInFlight), ended: make(chan struct{}),
		changing: map[any]int{}, down: errNotConnected,
	}
	c.changed.L = c
	go func() {
		ctx, cancel := t.bind(ctx)
		defer cancel()
		err := c.run(ctx, t, open)
		c.update(func() {
			if f, ok := ownFailure(err); ok {
				p.failed(f)
			}
			c.down, c.err = err, err
			close(c.ended)
		})
	}()
	return c
}

// run connects again and again, and returns why it stopped.
func (c *bidiStream[Request, Response]) run(ctx context.Context, t *transport, open opener[Request, Response]) error {
	var backoff refusal
	for {
		began := time.Now()
		err := t.withRetry(ctx, func(call *call) error { return c.runConnection(call, open) }, func(f *failure) bool {
			c.disconnected(ctx, f)
			return true
		})
		c.Lock()
		retrying := c.retrying
		c.Unlock()
		f, ok := ownFailure(err)
		if !ok || !retrying || !isRefusal(f) {
			return err
		}
		c.disconnected(ctx, f)
		if time.Since(began) > maxRefusalDelay {
			backoff = refusal{}
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(backoff.nextDelay()):
		}
	}
}

// disconnected logs an outage once, as callers wait through it with nothing else to show for it.
func (c *bidiStream[Request, Response]) disconnected(ctx context.Context, f *failure) {
	c.update(func() {
		if ReasonOf(c.down) != f.reason && f.reason != ReasonDraining {
			klog.FromContext(ctx).Error(f, "Watchgate stream is not connected, retrying", "reason", f.reason)
		}
		c.down = f
		c.handler.disconnected(f)
	})
}

func (c *bidiStream[Request, Response]) connected(ctx context.Context) {
	if reason := ReasonOf(c.down); reason != "" && reason != ReasonDraining {
		klog.FromContext(ctx).Info("Watchgate stream is connected")
	}
	c.down = nil
}

func (c *bidiStream[Request, Response]) update(change func()) {
	c.Lock()
	defer c.Unlock()
	change()
	c.changed.Broadcast()
}

// wakeOn wakes calls to await when ctx is done, until stop is called.
func (c *bidiStream[Request, Response]) wakeOn(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { c.update(func() {}) })
}

// await calls ready under the lock until it returns true. It returns false if the context ends first.
func (c *bidiStream[Request, Response]) await(ctx context.Context, ready func() bool) bool {
	c.Lock()
	defer c.Unlock()
	for ctx.Err() == nil {
		if ready() {
			return true
		}
		c.changed.Wait()
	}
	return false
}

func (c *bidiStream[Request, Response]) runConnection(call *call, open opener[Request, Response]) error {
	ctx, cancel := context.WithCancel(call.ctx)
	var sender wait.Group
	defer sender.Wait()
	defer cancel()
	c.wakeOn(ctx)
	call.dropHeld = func() bool {
		c.Lock()
		defer c.Unlock()
		return c.handler.dropHeld()
	}
	stream, err := open(call.stub, ctx)
	if err != nil {
		return err
	}
	accepted := call.opened(stream)
	c.update(func() {
		if accepted {
			c.connected(ctx)
		}
		callers := slices.DeleteFunc(c.inFlight, func(cmd *command[Request]) bool { return cmd.answer == nil })
		c.inFlight, c.sent = append(c.handler.restore(), callers...), 0
	})
	sender.Start(func() { c.send(ctx, stream) })
	for c.await(ctx, c.mayRead) {
		response, err := receive(call, stream)
		if err != nil {
			return err
		}
		c.update(func() { c.handler.receive(response, c.acknowledge) })
	}
	return ctx.Err()
}

func (c *bidiStream[Request, Response]) send(ctx context.Context, stream grpc.BidiStreamingClient[Request, Response]) {
	var request *Request
	next := func() bool {
		if c.sent == len(c.inFlight) {
			return false
		}
		request = c.inFlight[c.sent].request
		c.sent++
		return true
	}
	// If Send fails, Recv returns the cause.
	for c.await(ctx, next) && stream.Send(request) == nil {
	}
}

func (c *bidiStream[Request, Response]) mayRead() bool {
	backlog := c.handler.backlog()
	if backlog >= hardBacklogLimit {
		for _, cmd := range c.inFlight {
			c.answer(cmd, newError(ReasonLimitExceeded, "the request will apply, but only after its stream's unread events are read"))
		}
	}
	return backlog < softBacklogLimit || c.awaited > 0
}

func (c *bidiStream[Request, Response]) acknowledge(ack *pb.Ack) {
	if c.sent == 0 {
		return
	}
	cmd := c.inFlight[0]
	c.inFlight[0] = nil
	c.inFlight, c.sent = c.inFlight[1:], c.sent-1
	rejected := rejections{}
	for _, rejection := range ack.GetRejections() {
		rejected[int(rejection.GetIndex())] = rejectionError(rejection.GetReason(), rejection.GetMessage())
	}
	cmd.apply(rejected)
	if cmd.answer != nil {
		if c.changing[cmd.subject]--; c.changing[cmd.subject] == 0 {
			delete(c.changing, cmd.subject)
		}
		<-c.slots
		c.answer(cmd, nil)
	}
}

func (c *bidiStream[Request, Response]) answer(cmd *command[Request], err error) {
	if cmd.awaited {
		cmd.awaited = false
		c.awaited--
		cmd.answer <- err
	}
}

// request waits for the Ack, across reconnects. A request that was queued applies even if the
// context ends.
func (c *bidiStream[Request, Response]) request(ctx context.Context, subject any, request *Request, apply func(rejections)) (rejections, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	select {
	case c.slots <- struct{}{}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case <-c.ended:
		return nil, c.err
	}
	var rejected rejections
	cmd := &command[Request]{request: request, subject: subject, answer: make(chan error, 1), awaited: true, apply: func(r rejections) {
		rejected = r
		apply(r)
	}}
	c.pinned.Lock()
	c.update(func() {
		c.inFlight = append(c.inFlight, cmd)
		c.changing[subject]++
		c.awaited++
	})
	c.pinned.Unlock()
	select {
	case err := <-cmd.answer:
		if err != nil {
			return nil, err
		}
		return rejected, nil
	case <-ctx.Done():
		c.update(func() { c.answer(cmd, nil) })
		return nil, context.Cause(ctx)
	case <-c.ended:
		return nil, c.err
	}
}

// drain calls take under the lock and, whenever that finds an event, deliver outside it. It returns
// when deliver returns false, the context ends, or the bidiStream has ended and no event is left.
func (c *bidiStream[Request, Response]) drain(ctx context.Context, take, deliver func() bool) {
	defer c.wakeOn(ctx)()
	var found bool
	ready := func() bool {
		if found = take(); found && c.handler.backlog() < softBacklogLimit {
			c.changed.Broadcast()
		}
		return found || c.err != nil
	}
	for c.await(ctx, ready) && found && deliver() {
	}
}

func (c *bidiStream[Request, Response]) failure() error {
	c.Lock()
	defer c.Unlock()
	return c.err
}
