package main

import (
	"context"
	"fmt"
	"net"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
)

// startFactory runs a shared informer factory with client-go's defaults. Each resource is written
// as in "deployments.v1.apps". It prints "synced", and then the version of each updated Pod.
func startFactory(ctx context.Context, kubeconfig string, resources []string) error {
	client, err := newClientset(kubeconfig)
	if err != nil {
		return err
	}
	factory := informers.NewSharedInformerFactory(client, 0)
	for _, name := range resources {
		resource, _ := schema.ParseResourceArg(name)
		if resource == nil {
			return fmt.Errorf("%q is not RESOURCE.VERSION.GROUP", name)
		}
		if _, err := factory.ForResource(*resource); err != nil {
			return err
		}
	}
	_, err = factory.Core().V1().Pods().Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		UpdateFunc: func(_, pod any) { fmt.Println(pod.(*corev1.Pod).ResourceVersion) },
	})
	if err != nil {
		return err
	}
	factory.Start(ctx.Done())
	factory.WaitForCacheSync(ctx.Done())
	fmt.Println("synced")
	return nil
}

func newClientset(kubeconfig string) (*kubernetes.Clientset, error) {
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return nil, err
	}
	// With a dialer of its own, it shares no connection with another.
	config.Dial = (&net.Dialer{}).DialContext
	return kubernetes.NewForConfig(config)
}
