package watchgate

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestAddressesParseAsPeopleTypeThem(t *testing.T) {
	targets, err := parseTargets("gw, gw:1,http://gw:2/ ,dns:///gw:3,[::1]:4,:5,https://gw,unix:///a.sock,", false)
	if want := "[gw:7443 gw:1 gw:2 gw:3 [::1]:4 localhost:5 gw:7443 unix:/a.sock]"; err != nil || fmt.Sprint(targets) != want {
		t.Fatalf("got %v, %v; want %s", targets, err, want)
	}
	if targets[0].tls || !targets[6].tls {
		t.Error("without a CA, only https:// means TLS")
	}
	if targets, _ = parseTargets("gw,http://gw,unix:a", true); !targets[0].tls || targets[1].tls || targets[2].tls {
		t.Error("with a CA, only http:// and unix: mean plaintext")
	}
	for _, bad := range []string{"", "gw:port", "gw:70000", "ftp://gw", "gw/path", "unix:", "me@gw", "http://", "a b"} {
		if _, err := parseTargets(bad, false); ReasonOf(err) != ReasonInvalidConfig {
			t.Errorf("%q gave %v", bad, err)
		}
	}
}

// New never connects, so these addresses are only parsed.
func TestSettingsAreCheckedAtOnce(t *testing.T) {
	missing, token := t.TempDir()+"/missing", WithToken("secret\n")
	for _, c := range []struct {
		address   string
		options   []Option
		complaint string
	}{
		{"127.0.0.1,localhost,[::1],unix:a,https://gw.invalid", []Option{token}, ""},
		{"gw.invalid", []Option{token, AllowPlaintextToken()}, ""},
		{"localhost,gw.invalid", []Option{token}, "gw.invalid:7443 in plaintext"},
		{"localhost", []Option{WithToken("secret\nsecret")}, "one word"},
		{"localhost", []Option{WithTokenFile(missing)}, missing},
		{"localhost", []Option{WithTokenFile(os.DevNull)}, "is empty"},
		{"localhost", []Option{WithCAFile(os.DevNull)}, "no PEM certificate"},
		{"localhost", []Option{WithIdentityFiles(missing, missing)}, missing},
	} {
		_, err := New(c.address, c.options...)
		if text := fmt.Sprint(err); (err == nil) != (c.complaint == "") || !strings.Contains(text, c.complaint) || strings.Contains(text, "secret") {
			t.Errorf("%s: got %v, want %q", c.address, err, c.complaint)
		}
	}
}

func TestTokensWorkAsEditorsAndShellsLeaveThem(t *testing.T) {
	for _, text := range []string{"t.1", "\ufefft.1\r\n", " Bearer t.1 "} {
		if token, err := (security{token: text}).bearer(); token != "t.1" || err != nil {
			t.Errorf("%q gave %q, %v", text, token, err)
		}
	}
}

func TestDelaysGrowUntilAnAttemptLasts(t *testing.T) {
	var r retry
	lost := newError(ReasonDisconnected, "")
	for i := range 40 {
		delay, ok := r.after(lost, 0, false)
		if !ok || delay > maxDelay || i == 0 && delay > initialDelay || i > 7 && delay < maxDelay/2 {
			t.Fatalf("delay %d is %s, %t", i, delay, ok)
		}
	}
	if delay, _ := r.after(lost, stableAfter, true); delay > initialDelay {
		t.Errorf("the delay stayed at %s", delay)
	}
	if delay, _ := r.after(&failure{retryable: true, retryAfter: time.Hour}, 0, false); delay < time.Hour {
		t.Errorf("%s is sooner than advised", delay)
	}
	if _, ok := r.after(newError(ReasonForbidden, ""), 0, false); ok {
		t.Error("a permanent error was retried")
	}
}

func TestCredentialsGetOneMoreChanceAfterEachStreamThatWorked(t *testing.T) {
	var r retry
	for i, c := range []struct{ worked, retried bool }{{false, true}, {true, true}, {true, true}, {false, false}} {
		if _, ok := r.after(newError(ReasonUnauthenticated, ""), 0, c.worked); ok != c.retried {
			t.Errorf("attempt %d: retried is %t", i, ok)
		}
	}
}

func TestAReflectorGivesUpAVersionThatTheGatewayCannotReach(t *testing.T) {
	if !apierrors.HasStatusCause(newError(ReasonNotCaughtUp, ""), metav1.CauseTypeResourceVersionTooLarge) {
		t.Error("the status lacks the cause that a reflector looks for")
	}
}
