# An object of each built-in kind that a new cluster lacks. Each selectable field has a value of its own.
# Those without a name are called `sample`.
- apiVersion: v1
  kind: Pod
  spec: &pod
    containers: [{name: c, image: i}]
    nodeName: node
    hostNetwork: true
    restartPolicy: Always
    schedulerName: scheduler
    serviceAccountName: account
  status: {phase: Running, podIP: 192.0.2.1, podIPs: [{ip: 192.0.2.1}]}
- apiVersion: v1
  kind: Pod
  metadata: {name: unbound}
  spec: {containers: [{name: c, image: i}]}
  status: {nominatedNodeName: nominated}
- apiVersion: v1
  kind: PodTemplate
  template: &template {metadata: {labels: {k: v}}, spec: *pod}
- {apiVersion: v1, kind: ReplicationController, spec: {template: *template}, status: {replicas: 300}}
- {apiVersion: v1, kind: Secret, type: example.com/type, data: {k: /w==}}
- {apiVersion: v1, kind: ServiceAccount}
- {apiVersion: v1, kind: Service, spec: {ports: [{port: 1}]}}
- {apiVersion: v1, kind: Endpoints}
- {apiVersion: v1, kind: Node, spec: {unschedulable: true}}
- {apiVersion: v1, kind: LimitRange}
- {apiVersion: v1, kind: ResourceQuota}
- apiVersion: v1
  kind: PersistentVolume
  spec: {accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}, hostPath: {path: /v}}
- apiVersion: v1
  kind: PersistentVolumeClaim
  spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
- apiVersion: v1
  kind: Event
  involvedObject:
    {kind: Pod, namespace: default, name: web, uid: u, apiVersion: v1, resourceVersion: "7", fieldPath: spec}
  reason: Pulled
  type: Warning
  source: {component: kubelet}
  reportingComponent: reporter
- {apiVersion: apps/v1, kind: Deployment, spec: &workload {selector: {matchLabels: {k: v}}, template: *template}}
- {apiVersion: apps/v1, kind: ReplicaSet, spec: *workload}
- {apiVersion: apps/v1, kind: StatefulSet, spec: *workload}
- {apiVersion: apps/v1, kind: DaemonSet, spec: *workload}
- {apiVersion: apps/v1, kind: ControllerRevision, revision: 1, data: {k: v}}
- apiVersion: batch/v1
  kind: Job
  spec: &job {template: {spec: {containers: [{name: c, image: i}], restartPolicy: Never}}}
  status: {succeeded: 2}
- {apiVersion: batch/v1, kind: CronJob, spec: {schedule: "@daily", jobTemplate: {spec: *job}}}
- apiVersion: autoscaling/v2
  kind: HorizontalPodAutoscaler
  spec: {maxReplicas: 2, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: sample}}
- {apiVersion: policy/v1, kind: PodDisruptionBudget}
- {apiVersion: coordination.k8s.io/v1, kind: Lease}
- {apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4}
- {apiVersion: networking.k8s.io/v1, kind: NetworkPolicy}
- {apiVersion: networking.k8s.io/v1, kind: IngressClass, spec: {controller: example.com/c}}
- apiVersion: networking.k8s.io/v1
  kind: Ingress
  spec: {defaultBackend: {service: {name: sample, port: {number: 1}}}}
- {apiVersion: node.k8s.io/v1, kind: RuntimeClass, handler: h}
- {apiVersion: storage.k8s.io/v1, kind: StorageClass, provisioner: example.com/p}
- {apiVersion: storage.k8s.io/v1, kind: CSIDriver, spec: {}}
- {apiVersion: storage.k8s.io/v1, kind: CSINode, spec: {drivers: []}}
- {apiVersion: storage.k8s.io/v1, kind: CSIStorageCapacity, storageClassName: sample}
- {apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, driverName: d, parameters: {k: v}}
- apiVersion: storage.k8s.io/v1
  kind: VolumeAttachment
  spec: {attacher: a, nodeName: node, source: {persistentVolumeName: sample}}
- {apiVersion: resource.k8s.io/v1, kind: DeviceClass, spec: {}}
- {apiVersion: resource.k8s.io/v1, kind: ResourceClaim, spec: {}}
- {apiVersion: resource.k8s.io/v1, kind: ResourceClaimTemplate, spec: {spec: {}}}
- apiVersion: resource.k8s.io/v1
  kind: ResourceSlice
  spec: {driver: example.com, nodeName: node, pool: {name: p, resourceSliceCount: 1}}
- {apiVersion: admissionregistration.k8s.io/v1, kind: MutatingWebhookConfiguration}
- {apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration}
- apiVersion: admissionregistration.k8s.io/v1
  kind: ValidatingAdmissionPolicy
  spec:
    matchConstraints: {resourceRules: [{apiGroups: [x], apiVersions: [v1], resources: [x], operations: [CREATE]}]}
    validations: [{expression: "true"}]
- apiVersion: admissionregistration.k8s.io/v1
  kind: ValidatingAdmissionPolicyBinding
  spec: {policyName: sample, validationActions: [Audit]}
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata: {name: samples.example.com}
  spec:
    group: example.com
    scope: Cluster
    names: {plural: samples, kind: Sample}
    versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
- apiVersion: certificates.k8s.io/v1
  kind: CertificateSigningRequest
  spec:
    signerName: example.com/signer
    usages: [client auth]
    request: LS0tLS1CRUdJTiBDRVJUSUZJQ0FURSBSRVFVRVNULS0tLS0KTUlHUU1FUUNBUUF3RVRFUE1BMEdBMVVFQXd3R2MyRnRjR3hsTUNvd0JRWURLMlZ3QXlFQVA4bmRWUVp3cURKaApidEhOeS9DNCs4RVh1MjV4YS9mZDdCVW1JUW1XVDlTZ0FEQUZCZ01yWlhBRFFRQWZxOHFwelVhL3krd0JvYzhVCkZudElaMElRUTZlb3d3UkNYWUlkTDhkd2JCcUd2QkIwbzNJTmVTT203Mm1XUWpyTko0RmdzMjZXby93SCtjKzkKcExjTgotLS0tLUVORCBDRVJUSUZJQ0FURSBSRVFVRVNULS0tLS0K
