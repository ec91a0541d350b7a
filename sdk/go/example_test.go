package watchgate_test

import (
	"context"
	"fmt"
	"log"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"watchgate"
)

var (
	ctx    context.Context
	client *watchgate.Client
)

func ExampleNew() {
	client, err := watchgate.New("watchgate.watchgate.svc:7443",
		watchgate.WithCAFile("/etc/watchgate/ca.crt"), watchgate.WithServiceAccount())
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
}

func ExampleClient_Watch() {
	w, err := client.Watch(ctx, watchgate.Query{Type: &corev1.Pod{}, LabelSelector: "app=web"})
	if err != nil {
		log.Fatal(err)
	}
	defer w.Stop()
	for event := range w.ResultChan() {
		if event.Type == watch.Error {
			log.Fatal(apierrors.FromObject(event.Object))
		}
		fmt.Println(event.Type, event.Object.(*corev1.Pod).Name)
	}
}

func ExampleClient_List() {
	var pods corev1.PodList
	info, err := client.List(ctx, watchgate.Query{Namespace: "shop", Fields: []string{"status.phase"}}, &pods)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(len(pods.Items), "pods; stale:", info.Stale)
}

func ExampleClient_ListerWatcher() {
	pods := client.ListerWatcher(watchgate.Query{Type: &corev1.Pod{}, View: watchgate.ViewNoManagedFields})
	informer := cache.NewSharedIndexInformer(pods, &corev1.Pod{}, 0, cache.Indexers{})
	go informer.RunWithContext(watchgate.WithStore(ctx, informer.GetStore()))
	cache.WaitForCacheSync(ctx.Done(), informer.HasSynced)
}

func ExampleRegistrar() {
	registrar := client.Registrar(ctx, "policy")
	err := registrar.Replace(ctx, map[string]watchgate.Query{
		"pods":      {Type: &corev1.Pod{}},
		"ingresses": {Resource: "ingresses", Namespace: "shop"},
	})
	if err != nil {
		log.Fatal(err)
	}
	for id, event := range registrar.Events(ctx) {
		fmt.Println(id, event.Type)
	}
}

func ExampleTracker() {
	tracker := client.Tracker(ctx, 30*time.Minute)
	web := watchgate.Observer{Namespace: "shop", Name: "web"}
	if err := tracker.Track(ctx, web, watchgate.Query{Resource: "configmaps", Name: "settings"}); err != nil {
		log.Fatal(err)
	}
	for event := range tracker.Events(ctx) {
		if event.Type == watchgate.Triggered {
			fmt.Println("reconcile", event.Observer.Name)
		}
	}
}

func ExampleClient_WaitUntil() {
	web := watchgate.Query{Type: &corev1.Pod{}, Namespace: "shop", Name: "web"}
	if _, err := client.WaitUntil(ctx, web, func(pod runtime.Object) bool { return pod == nil }); err != nil {
		log.Fatal(err)
	}
}
