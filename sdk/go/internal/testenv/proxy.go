package testenv

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// Proxy relays connections to a gateway, and breaks them on request.
type Proxy struct {
	Address string
	// Received counts the bytes that clients have been sent.
	Received atomic.Int64

	mu               sync.Mutex
	target           string
	clients, servers []net.Conn
}

// StartProxy listens on a free loopback port.
func StartProxy(t *testing.T, target string) *Proxy {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Check(t, err)
	p := &Proxy{Address: listener.Addr().String(), target: target}
	t.Cleanup(func() {
		listener.Close()
		p.Disconnect()
	})
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			p.relay(client)
		}
	}()
	return p
}

func (p *Proxy) relay(client net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.target == "" {
		client.Close()
		return
	}
	server, err := net.Dial("tcp", p.target)
	if err != nil {
		client.Close()
		return
	}
	p.clients, p.servers = append(p.clients, client), append(p.servers, server)
	go io.Copy(client, io.TeeReader(server, counter{&p.Received}))
	go io.Copy(server, client)
}

type counter struct{ *atomic.Int64 }

func (c counter) Write(bytes []byte) (int, error) {
	c.Add(int64(len(bytes)))
	return len(bytes), nil
}

// Silence ends the present connections without telling their clients.
func (p *Proxy) Silence() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, server := range p.servers {
		server.Close()
	}
}

// Disconnect closes the present connections, and refuses new ones.
func (p *Proxy) Disconnect() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, conn := range append(p.clients, p.servers...) {
		conn.Close()
	}
	p.target, p.clients, p.servers = "", nil, nil
}

// Route sends new connections to a gateway.
func (p *Proxy) Route(target string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.target = target
}
