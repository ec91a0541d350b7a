package watchgate_test

import (
	"bufio"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	. "watchgate/internal/testenv"
)

func readFile(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	Check(t, err)
	return string(text)
}

func TestTheManualsSnippetsAreCompiled(t *testing.T) {
	compiled := readFile(t, "examples/pods/main.go")
	for _, path := range []string{"example_test.go", "ctrlsource/example_test.go", "ctrlcache/example_test.go"} {
		compiled += strings.ReplaceAll(readFile(t, path), "\n\t", "\n")
	}
	snippets := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(readFile(t, "../../docs/go.md"), -1)
	if len(snippets) == 0 {
		t.Fatal("the manual has no Go")
	}
	for _, snippet := range snippets {
		if !strings.Contains(compiled, snippet[1]) {
			t.Errorf("this is in no example:\n%s", snippet[1])
		}
	}
}

func TestAFreshModuleWorksThroughReplace(t *testing.T) {
	t.Parallel()
	project := t.TempDir()
	sdk, err := os.Getwd()
	Check(t, err)
	Check(t, os.CopyFS(project, os.DirFS("examples/pods")))
	// With the checksums known, the test need not ask for them.
	Check(t, os.WriteFile(filepath.Join(project, "go.sum"), []byte(readFile(t, "go.sum")), 0o600))
	for _, arguments := range [][]string{
		{"mod", "init", "pods"},
		{"mod", "edit", "-go=1.24.0", "-require=k8s.io/client-go@v0.34.0", "-require=watchgate@v0.0.0", "-replace=watchgate=" + sdk},
		{"mod", "tidy"},
		{"build", "-ldflags=-w", "."},
	} {
		step := exec.Command("go", arguments...)
		step.Dir = project
		if output, err := step.CombinedOutput(); err != nil {
			t.Fatalf("go %s: %v\n%s", arguments, err, output)
		}
	}
	required := readFile(t, filepath.Join(project, "go.mod"))
	if !strings.Contains(required, "\ngo 1.24.0\n") || !strings.Contains(required, "client-go v0.34.0") {
		t.Errorf("the SDK forced an upgrade:\n%s", required)
	}
	if strings.Contains(required, "controller-runtime") {
		t.Error("a program without ctrlsource requires controller-runtime")
	}

	cluster := NewCluster(t)
	_, err = cluster.CoreV1().Pods(cluster.Namespace).Create(t.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "web"},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "web", Image: "web"}}},
	}, metav1.CreateOptions{})
	Check(t, err)
	program := exec.CommandContext(t.Context(), filepath.Join(project, "pods"), StartGateway(t).Address)
	output, err := program.StdoutPipe()
	Check(t, err)
	Check(t, program.Start())
	t.Cleanup(func() { _ = program.Wait() })
	printed := lines(t, func(yield func(string) bool) {
		for scanner := bufio.NewScanner(output); scanner.Scan() && yield(scanner.Text()); {
		}
	}, strings.TrimSpace)
	for Next(t, printed) != "ADDED "+cluster.Namespace+" web Pending" {
	}
}
