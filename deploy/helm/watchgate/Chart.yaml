apiVersion: v2
name: watchgate
description: A gRPC watch gateway for Kubernetes
type: application
version: 0.1.0
appVersion: 0.1.0
# The gateway needs aggregated discovery, and the Pod needs the sleep hook.
kubeVersion: ">=1.30.0-0"
