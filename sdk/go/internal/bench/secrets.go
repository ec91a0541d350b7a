package main

import (
	"context"
	"fmt"
	"runtime/debug"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/informers"
)

// holdSecrets runs client-go's informer on the Secrets of the namespace default, reads the named
// ones from its cache and prints "synced". Without names it starts no informer.
func holdSecrets(ctx context.Context, kubeconfig string, names []string) error {
	client, err := newClientset(kubeconfig)
	if err != nil {
		return err
	}
	if len(names) > 0 {
		factory := informers.NewSharedInformerFactoryWithOptions(client, 0, informers.WithNamespace(metav1.NamespaceDefault))
		secrets := factory.Core().V1().Secrets().Lister().Secrets(metav1.NamespaceDefault)
		factory.Start(ctx.Done())
		factory.WaitForCacheSync(ctx.Done())
		for _, name := range names {
			if _, err := secrets.Get(name); err != nil {
				return err
			}
		}
	}
	// The caller measures what it holds, not the garbage of loading it.
	debug.FreeOSMemory()
	fmt.Println("synced")
	return nil
}
