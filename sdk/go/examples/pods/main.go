// Command pods prints each pod's phase as it changes. Its argument is the gateway's address.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"

	corev1 "k8s.io/api/core/v1"

	"watchgate"
)

func main() {
	flag.Parse()
	client, err := watchgate.New(flag.Arg(0))
	if err != nil {
		log.Fatal(err)
	}
	for event := range client.Events(context.Background(), watchgate.Query{Type: &corev1.Pod{}}) {
		if pod, ok := event.Object.(*corev1.Pod); ok {
			fmt.Println(event.Type, pod.Namespace, pod.Name, pod.Status.Phase)
		} else if event.Err != nil {
			log.Fatal(event.Err)
		}
	}
}
