package main

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/tools/cache"
)

// startInformers runs one Pod informer per kubeconfig, all at once and each on a connection of its
// own. They decode every Pod, but keep only its name. It prints "synced" once all have every Pod.
func startInformers(ctx context.Context, kubeconfigs []string) error {
	keepName := func(object any) (any, error) {
		pod := object.(*corev1.Pod)
		return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}}, nil
	}
	var synced []cache.InformerSynced
	for _, kubeconfig := range kubeconfigs {
		client, err := newClientset(kubeconfig)
		if err != nil {
			return err
		}
		informer := coreinformers.NewPodInformer(client, metav1.NamespaceDefault, 0, nil)
		if err := informer.SetTransform(keepName); err != nil {
			return err
		}
		go informer.RunWithContext(ctx)
		synced = append(synced, informer.HasSynced)
	}
	cache.WaitForCacheSync(ctx.Done(), synced...)
	fmt.Println("synced")
	return nil
}
