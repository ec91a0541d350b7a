image:
  # Required: no image is published, so build one from deploy/Dockerfile.
  repository: ""
  # The chart's appVersion, if empty.
  tag: ""
  # As sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# What the gateway may list and watch. Each caller needs its own permission for what it asks for, too.
rbac:
  create: true
  # As PLURAL.GROUP, or PLURAL in the core group. *.GROUP is a whole group.
  resources:
    - configmaps
    - pods
    - services
    - daemonsets.apps
    - deployments.apps
    - replicasets.apps
    - statefulsets.apps
    - cronjobs.batch
    - jobs.batch
    - endpointslices.discovery.k8s.io
  # Grants `resources` in just these namespaces. With none, across the cluster.
  namespaces: []
  # Granted across the cluster whatever `namespaces` says, as nodes must be.
  clusterResources: []
  # RBAC subjects that may run `watchgate status`, such as {kind: Group, name: operators}.
  statusReaders: []

# Resources to load before a replica is ready, written as under `rbac`, or as shop/pods, pods:protobuf or secrets:metadata.
warm: []

# With neither a Secret nor an issuer, the chart makes a CA and a certificate.
tls:
  # False serves plaintext, for a mesh that encrypts.
  enabled: true
  # A Secret with tls.crt and tls.key.
  secretName: ""
  certManager:
    # Such as {kind: ClusterIssuer, name: internal}.
    issuerRef: {}
  # DNS names for the certificate besides the Service's.
  extraNames: []
  # A ConfigMap whose ca.crt signs the certificates of clients.
  clientCAConfigMap: ""

auth:
  # With `none`, whoever can connect reads all that the gateway may.
  mode: kubernetes
  # Token audiences to accept besides the apiserver's own.
  audiences: []

# Kubernetes' own API on port 6443, for programs that need no change. It needs TLS and auth.mode=kubernetes.
kubeAPI:
  enabled: false

resources:
  requests:
    cpu: 250m
  limits:
    # Kubernetes makes this the request too, unless one is given.
    memory: 1Gi
# At most half of the memory limit; 40% of it, if empty.
maxCacheBytes: ""

replicas: 2
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 6
  targetCPUUtilizationPercentage: 70
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1
# How soon streams spread to new replicas. If empty: 30m with autoscaling, else never.
maxStreamAge: ""
# The Pod's grace period follows from this.
drainTimeoutSeconds: 10

service:
  type: ClusterIP
  annotations: {}
networkPolicy:
  enabled: false
  # NetworkPolicy peers that may reach the gRPC port and that of kubeAPI, such as {namespaceSelector: {}}.
  clients: []
  # Those that may reach the admin port. The kubelet's probes always can.
  scrapers: []
  # Egress rules, which must allow the apiserver. With none, egress is not restricted.
  egress: []

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

log:
  format: json
  level: info
# More flags of `watchgate serve`, such as --linger=5m.
extraArgs: []
# Variables of the container, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: []

# Listens on [::] in place of 0.0.0.0.
ipv6: false
# Null leaves the choice to a platform that assigns users.
runAsUser: 65532
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# Each selects this release's Pods, unless it has a labelSelector.
topologySpreadConstraints:
  - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
extraVolumes: []
extraVolumeMounts: []
