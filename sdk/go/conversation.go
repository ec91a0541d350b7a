package watchgate

import (
	"context"
	"errors"
	"slices"
	"sync"

	"google.golang.org/grpc"

	pb "watchgate/watchgatev1"
)

const (
	// Callers wait once this many requests are unanswered.
	mostInFlight = 1024
	// Beyond this backlog a stream is read only to reach an Ack, for which the reader of the events
	// may be waiting.
	shortBacklog = 64
	// At this backlog it is not read at all.
	fullBacklog = 1 << 16
)

// party is the client's side of Track or ReplaceWatches. It holds what the gateway has
// acknowledged, does no I/O, and is called only under its conversation's lock.
type party[Request, Response any] interface {
	// restore returns the commands that give a new stream what the last one had.
	restore() []*command[Request]
	receive(response *Response, acknowledge func(*pb.Ack))
	disconnected(*failure)
	failed(*failure)
	// backlog is how many unread events hold up the stream.
	backlog() int
}

// rejections are the items of a request that the gateway refused, by their position in it.
type rejections map[int]error

type command[Request any] struct {
	request *Request
	// apply records the request in the party, at its Ack.
	apply func(rejections)
	// answer is nil for a command that restores.
	answer chan error
	// awaited is set while a caller waits for the answer.
	awaited bool
}

// conversation is a bidirectional stream of acknowledged requests that outlives its connections. A
// new connection first restores the party, then repeats the requests that were still unanswered.
type conversation[Request, Response any] struct {
	party party[Request, Response]
	// slots holds a token for each caller's command that is in flight.
	slots chan struct{}
	ended chan struct{}

	sync.Mutex
	changed sync.Cond
	// inFlight is the commands without an Ack, oldest first. This connection has sent the first few.
	inFlight []*command[Request]
	sent     int
	awaited  int
	err      error
}

type opener[Request, Response any] func(pb.WatchServiceClient, context.Context, ...grpc.CallOption) (grpc.BidiStreamingClient[Request, Response], error)

func startConversation[Request, Response any](ctx context.Context, t *transport, p party[Request, Response], open opener[Request, Response]) *conversation[Request, Response] {
	c := &conversation[Request, Response]{party: p, slots: make(chan struct{}, mostInFlight), ended: make(chan struct{})}
	c.changed.L = c
	go func() {
		ctx, cancel := t.bind(ctx)
		defer cancel()
		err := t.persist(ctx, func(call *call) error { return c.converse(call, open) }, func(f *failure) bool {
			c.update(func() { p.disconnected(f) })
			return true
		})
		c.update(func() {
			if f, ok := errors.AsType[*failure](err); ok {
				p.failed(f)
			}
			c.err = err
			close(c.ended)
		})
	}()
	return c
}

func (c *conversation[Request, Response]) update(change func()) {
	c.Lock()
	defer c.Unlock()
	change()
	c.changed.Broadcast()
}

// wakeOn makes await notice the end of a context, until the result is called.
func (c *conversation[Request, Response]) wakeOn(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { c.update(func() {}) })
}

// await calls ready under the lock until it holds. It is false if the context ends first.
func (c *conversation[Request, Response]) await(ctx context.Context, ready func() bool) bool {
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

func (c *conversation[Request, Response]) converse(call *call, open opener[Request, Response]) error {
	ctx, cancel := context.WithCancel(call.ctx)
	var sender sync.WaitGroup
	defer sender.Wait()
	defer cancel()
	c.wakeOn(ctx)
	stream, err := open(call.stub, ctx)
	if err != nil {
		return err
	}
	call.opened(stream)
	c.update(func() {
		callers := slices.DeleteFunc(c.inFlight, func(cmd *command[Request]) bool { return cmd.answer == nil })
		c.inFlight, c.sent = append(c.party.restore(), callers...), 0
	})
	sender.Go(func() { c.send(ctx, stream) })
	for c.await(ctx, c.mayRead) {
		response, err := receive(call, stream)
		if err != nil {
			return err
		}
		c.update(func() { c.party.receive(response, c.acknowledge) })
	}
	return ctx.Err()
}

func (c *conversation[Request, Response]) send(ctx context.Context, stream grpc.BidiStreamingClient[Request, Response]) {
	var request *Request
	next := func() bool {
		if c.sent == len(c.inFlight) {
			return false
		}
		request = c.inFlight[c.sent].request
		c.sent++
		return true
	}
	// If sending fails, receiving says why.
	for c.await(ctx, next) && stream.Send(request) == nil {
	}
}

func (c *conversation[Request, Response]) mayRead() bool {
	backlog := c.party.backlog()
	if backlog >= fullBacklog {
		for _, cmd := range c.inFlight {
			c.answer(cmd, newError(ReasonLimitExceeded, "the request will apply, but only after its stream's unread events are read"))
		}
	}
	return backlog < shortBacklog || c.awaited > 0
}

func (c *conversation[Request, Response]) acknowledge(ack *pb.Ack) {
	if c.sent == 0 {
		return
	}
	cmd := c.inFlight[0]
	c.inFlight[0] = nil
	c.inFlight, c.sent = c.inFlight[1:], c.sent-1
	refused := rejections{}
	for _, rejection := range ack.GetRejections() {
		refused[int(rejection.GetIndex())] = refusal(rejection.GetReason(), rejection.GetMessage())
	}
	cmd.apply(refused)
	if cmd.answer != nil {
		<-c.slots
		c.answer(cmd, nil)
	}
}

func (c *conversation[Request, Response]) answer(cmd *command[Request], err error) {
	if cmd.awaited {
		cmd.awaited = false
		c.awaited--
		cmd.answer <- err
	}
}

// request waits for the Ack, across reconnects. A request that was queued applies even if the
// context ends.
func (c *conversation[Request, Response]) request(ctx context.Context, request *Request, apply func(rejections)) (rejections, error) {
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
	var refused rejections
	cmd := &command[Request]{request: request, answer: make(chan error, 1), awaited: true, apply: func(r rejections) {
		refused = r
		apply(r)
	}}
	c.update(func() {
		c.inFlight = append(c.inFlight, cmd)
		c.awaited++
	})
	select {
	case err := <-cmd.answer:
		if err != nil {
			return nil, err
		}
		return refused, nil
	case <-ctx.Done():
		c.update(func() { c.answer(cmd, nil) })
		return nil, context.Cause(ctx)
	case <-c.ended:
		return nil, c.err
	}
}

// drain calls take under the lock and, whenever that finds an event, deliver outside it. It returns
// when deliver says so, the context ends, or the conversation has ended and no event is left.
func (c *conversation[Request, Response]) drain(ctx context.Context, take, deliver func() bool) {
	defer c.wakeOn(ctx)()
	var found bool
	ready := func() bool {
		if found = take(); found && c.party.backlog() < shortBacklog {
			c.changed.Broadcast()
		}
		return found || c.err != nil
	}
	for c.await(ctx, ready) && found && deliver() {
	}
}

func (c *conversation[Request, Response]) failure() error {
	c.Lock()
	defer c.Unlock()
	return c.err
}
