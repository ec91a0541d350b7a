package testenv

import (
	"bufio"
	"encoding/json"
	"os/exec"
	"slices"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/util/wait"

	"watchgate"
)

// Gateway is a running `watchgate serve`.
type Gateway struct {
	Address string
	// KubeAddress is that of --kube-listen.
	KubeAddress string
	// Kill ends it at once, as the end of the test also does.
	Kill func()
}

// StartGateway serves the test cluster on a free loopback port, unless the flags say otherwise.
func StartGateway(t *testing.T, flags ...string) *Gateway {
	t.Helper()
	if !slices.Contains(flags, "--listen") {
		flags = append(flags, "--listen", "127.0.0.1:0")
	}
	if !slices.Contains(flags, "--kubeconfig") {
		flags = append(flags, "--kubeconfig", variable(t, "WATCHGATE_TEST_KUBECONFIG"))
	}
	serve := []string{"serve", "--log-format", "json"}
	process := exec.Command(variable(t, "WATCHGATE_TEST_BINARY"), append(serve, flags...)...)
	process.Env = []string{}
	logs, err := process.StderrPipe()
	Check(t, err)
	Check(t, process.Start())

	gateway, address := &Gateway{}, make(chan string, 1)
	var reading wait.Group
	reading.Start(func() {
		defer close(address)
		for lines := bufio.NewScanner(logs); lines.Scan(); {
			t.Log(lines.Text())
			var line struct{ Message, Address string }
			_ = json.Unmarshal(lines.Bytes(), &line)
			switch line.Message {
			case "kube listening":
				gateway.KubeAddress = line.Address
			case "listening":
				address <- line.Address
			}
		}
	})
	kill := sync.OnceFunc(func() {
		_ = process.Process.Kill()
		reading.Wait()
		_ = process.Wait()
	})
	t.Cleanup(kill)
	gateway.Address, gateway.Kill = Next(t, address), kill
	return gateway
}

// Connect makes a client that lasts as long as the test.
func Connect(t *testing.T, addresses string, options ...watchgate.Option) *watchgate.Client {
	t.Helper()
	client, err := watchgate.New(addresses, options...)
	Check(t, err)
	t.Cleanup(client.Close)
	return client
}
