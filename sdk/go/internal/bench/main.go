// Command bench watches typed Pods in the namespace default, so that its caller can measure the CPU
// that this takes: through the SDK, or with client-go and protobuf from the apiserver.
//
// It prints "synced" once it has the initial set and "done" after COUNT modifications, and then
// waits for standard input to close.
//
// In the mode "factory" it runs client-go's informers, so that its caller can count their requests.
// In the mode "informers" it starts several on the Pods at once.
// In the mode "secrets" it holds an informer's Secrets, so that its caller can measure their memory.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"

	"watchgate"
)

const usage = `usage: go-bench gateway|direct KUBECONFIG ADDRESS CA_FILE COUNT
       go-bench factory KUBECONFIG RESOURCE...
       go-bench informers KUBECONFIG...
       go-bench secrets KUBECONFIG [NAME...]`

func main() {
	go func() {
		if err := run(os.Args[1:]); err != nil {
			log.Fatal(err)
		}
	}()
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func run(args []string) error {
	// With an empty path, client-go would look for a cluster by itself.
	if len(args) < 2 || args[1] == "" {
		return errors.New(usage)
	}
	switch args[0] {
	case "factory":
		return startFactory(context.Background(), args[1], args[2:])
	case "informers":
		return startInformers(context.Background(), args[1:])
	case "secrets":
		return holdSecrets(context.Background(), args[1], args[2:])
	}
	if len(args) != 5 {
		return errors.New(usage)
	}
	count, err := strconv.ParseUint(args[4], 10, 64)
	if err != nil {
		return errors.New(usage)
	}
	return measure(args[0], args[1], args[2], args[3], count)
}

func measure(mode, kubeconfig, address, caFile string, count uint64) error {
	var w watch.Interface
	err := errors.New(usage)
	switch mode {
	case "gateway":
		w, err = throughGateway(address, caFile)
	case "direct":
		w, err = direct(kubeconfig)
	}
	if err != nil {
		return err
	}
	fmt.Println("synced")
	for count > 0 {
		event, err := next(w)
		if err != nil {
			return err
		}
		if _, isPod := event.Object.(*corev1.Pod); isPod && event.Type == watch.Modified {
			count--
		}
	}
	fmt.Println("done")
	return nil
}

func next(w watch.Interface) (watch.Event, error) {
	event, open := <-w.ResultChan()
	if !open {
		return event, errors.New("the watch ended early")
	}
	if event.Type == watch.Error {
		return event, apierrors.FromObject(event.Object)
	}
	return event, nil
}

func throughGateway(address, caFile string) (watch.Interface, error) {
	client, err := watchgate.New(address, watchgate.WithCAFile(caFile))
	if err != nil {
		return nil, err
	}
	w, err := client.Watch(context.Background(), watchgate.Query{Type: &corev1.Pod{}, Namespace: metav1.NamespaceDefault, Bookmarks: true})
	for event := (watch.Event{}); err == nil && event.Type != watch.Bookmark; {
		event, err = next(w)
	}
	return w, err
}

func direct(kubeconfig string) (watch.Interface, error) {
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return nil, err
	}
	config.ContentType = runtime.ContentTypeProtobuf
	client, err := coreclient.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	pods := client.Pods(metav1.NamespaceDefault)
	list, err := pods.List(context.Background(), metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	return pods.Watch(context.Background(), metav1.ListOptions{ResourceVersion: list.ResourceVersion})
}
