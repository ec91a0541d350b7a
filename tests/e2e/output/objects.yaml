# Objects for kubectl's columns, by the path of their kind. NS and RUN stand for the test's namespace,
# and AGO_n for the time n hours ago. A Pod without a spec gets the containers that its status has.
api/v1/NS/pods:
  - metadata: {name: new, labels: {app: web, example.com/tier: front}}
    spec: {containers: [{name: a, image: i}], schedulingGates: [{name: g}]}
  - metadata: {name: web-10, labels: {app: web}}
    spec:
      nodeName: node-1
      readinessGates: [{conditionType: x}, {conditionType: z}]
      containers: [{name: a, image: i, resources: {requests: {memory: 1Gi}}}, {name: b, image: j}]
    status:
      phase: Running
      podIP: 10.1.0.1
      conditions: [{type: x, status: "True"}]
      containerStatuses:
        - {name: a, ready: true, restartCount: 9, state: {running: {}}}
        - {name: b, restartCount: 42, state: {waiting: {reason: CrashLoopBackOff}}, lastState: {terminated: {finishedAt: AGO_9}}}
  - metadata: {name: web-9, labels: {app: web}}
    spec: {containers: [{name: a, image: i, resources: {requests: {memory: 900Mi}}}]}
    status: {phase: Running, containerStatuses: [{name: a, ready: true, restartCount: 10, state: {running: {}}}]}
  - metadata: {name: evicted}
    status: {phase: Failed, reason: Evicted}
  - metadata: {name: killed}
    status: {phase: Failed, containerStatuses: [{name: a, state: {terminated: {exitCode: 137, signal: 9}}}]}
  - metadata: {name: exited}
    status: {phase: Running, containerStatuses: [{name: a, state: {terminated: {exitCode: 2}}}, {name: b, state: {waiting: {reason: Later}}}]}
  - metadata: {name: half-done}
    status: {phase: Running, containerStatuses: [{name: a, state: {terminated: {reason: Completed}}}, {name: b, ready: true, state: {running: {}}}]}
  - metadata: {name: half-done-ready}
    status:
      phase: Running
      conditions: [{type: Ready, status: "True"}]
      containerStatuses: [{name: a, state: {terminated: {reason: Completed}}}, {name: b, ready: true, state: {running: {}}}]
  - metadata: {name: half-failed}
    status: {phase: Failed, containerStatuses: [{name: a, state: {terminated: {reason: Completed}}}, {name: b, state: {terminated: {reason: Error, exitCode: 1}}}]}
  - metadata: {name: init-second}
    status: {phase: Pending, initContainerStatuses: [{name: i, restartCount: 2, state: {terminated: {exitCode: 0}}}, {name: j, restartCount: 1, state: {waiting: {reason: PodInitializing}}}]}
  - metadata: {name: init-failed}
    status: {phase: Pending, initContainerStatuses: [{name: i, state: {terminated: {exitCode: 3}}}, {name: j, restartCount: 5}]}
  - metadata: {name: init-pulling}
    status: {phase: Pending, initContainerStatuses: [{name: i, state: {waiting: {reason: ErrImagePull}}}]}
  - metadata: {name: sidecar}
    spec: {containers: [{name: a, image: i}], initContainers: [{name: i, image: i}, {name: s, image: i, restartPolicy: Always}]}
    status:
      phase: Running
      initContainerStatuses:
        - {name: i, restartCount: 7, state: {terminated: {exitCode: 0}}}
        - {name: s, started: true, ready: true, restartCount: 1, state: {running: {}}, lastState: {terminated: {finishedAt: AGO_50}}}
      containerStatuses: [{name: a, ready: true, restartCount: 2, state: {running: {}}}]
  - metadata: {name: deleted}
    spec: {nodeName: node-1, containers: [{name: a, image: i}]}
apis/apps/v1/NS/deployments:
  - metadata: {name: web}
    spec:
      replicas: 5
      selector: {matchLabels: {b: c}, matchExpressions: [{key: a, operator: In, values: [z, x]}, {key: d, operator: DoesNotExist}, {key: c, operator: NotIn, values: [v]}]}
      template: &template
        metadata: {labels: {a: x, b: c}}
        spec: {nodeSelector: {os: linux, disk: ssd}, containers: [{name: a, image: "i:1"}, {name: b, image: j}]}
    status: {replicas: 4, updatedReplicas: 3, readyReplicas: 2, availableReplicas: 1}
  - metadata: {name: down}
    spec: &workload {selector: {matchLabels: {a: x}}, template: *template}
apis/apps/v1/NS/replicasets:
  - {metadata: {name: web}, spec: *workload, status: {replicas: 3, readyReplicas: 2}}
apis/apps/v1/NS/statefulsets:
  - {metadata: {name: web}, spec: *workload, status: {replicas: 3, readyReplicas: 2}}
apis/apps/v1/NS/daemonsets:
  - metadata: {name: web}
    spec: *workload
    status: {desiredNumberScheduled: 5, currentNumberScheduled: 4, numberReady: 3, updatedNumberScheduled: 2, numberAvailable: 1, numberMisscheduled: 0}
api/v1/NS/replicationcontrollers:
  - {metadata: {name: web}, spec: {template: *template}, status: {replicas: 3, readyReplicas: 2}}
apis/batch/v1/NS/jobs:
  - metadata: {name: new}
    spec: &job {template: &once {spec: {restartPolicy: Never, containers: [{name: a, image: i}]}}}
  - {metadata: {name: parallel}, spec: {parallelism: 3, template: *once}, status: {startTime: AGO_20000, succeeded: 1}}
  - {metadata: {name: paused}, spec: *job, status: {conditions: [{type: Suspended, status: "True"}]}}
  - metadata: {name: done}
    spec: *job
    status:
      startTime: "2025-01-01T00:00:00Z"
      completionTime: "2025-01-01T00:03:07Z"
      succeeded: 1
      conditions: [{type: SuccessCriteriaMet, status: "True"}, {type: Complete, status: "True"}]
apis/batch/v1/NS/cronjobs:
  - {metadata: {name: new}, spec: {schedule: "* * * * *", jobTemplate: {spec: *job}}}
  - metadata: {name: paused}
    spec: {schedule: "@daily", timeZone: Etc/UTC, suspend: true, jobTemplate: {spec: *job}}
    status: {lastScheduleTime: AGO_300, active: [{name: j}]}
apis/autoscaling/v2/NS/horizontalpodautoscalers:
  - metadata: {name: new}
    spec: {maxReplicas: 3, scaleTargetRef: &target {apiVersion: apps/v1, kind: Deployment, name: web}}
  - metadata: {name: several}
    spec:
      maxReplicas: 3
      scaleTargetRef: *target
      metrics:
        - {type: External, external: {metric: {name: q}, target: {type: AverageValue, averageValue: 2k}}}
        - {type: Pods, pods: {metric: {name: r}, target: {type: AverageValue, averageValue: 500m}}}
        - {type: Resource, resource: {name: memory, target: {type: AverageValue, averageValue: 1Gi}}}
    status: {currentReplicas: 2, desiredReplicas: 2, currentMetrics: [{type: External, external: {metric: {name: q}, current: {value: "1", averageValue: "7"}}}]}
api/v1/NS/services:
  - {metadata: {name: headless}, spec: {clusterIP: None, selector: {b: c, a: x}}}
  - {metadata: {name: alias}, spec: {type: ExternalName, externalName: example.com}}
  - {metadata: {name: node}, spec: {type: NodePort, externalIPs: [192.0.2.1], ports: [{name: a, port: 80}, {name: b, port: 53, protocol: UDP}]}}
  - {metadata: {name: pending}, spec: {type: LoadBalancer, ports: [{port: 80}]}}
  - metadata: {name: balanced}
    spec: {type: LoadBalancer, externalIPs: [192.0.2.1], ports: [{port: 80}]}
    status: {loadBalancer: {ingress: [{hostname: a-long-name.example.com}, {ip: 192.0.2.9}]}}
api/v1/NS/persistentvolumeclaims:
  - {metadata: {name: new}, spec: {accessModes: [ReadWriteOnce], resources: &size {requests: {storage: 1Gi}}}}
  - metadata: {name: bound}
    spec: {accessModes: [ReadWriteOnce], resources: *size, volumeName: v, storageClassName: fast, volumeMode: Block}
    status: {phase: Bound, capacity: {storage: 2Gi}, accessModes: [ReadWriteMany, ReadWriteOnce]}
api/v1/NS/events:
  - metadata: {name: a}
    involvedObject: {kind: Pod, namespace: RUN, name: web-10, fieldPath: "spec.containers{b}"}
    type: Warning
    reason: BackOff
    message: " Back-off restarting\nthe container "
    source: {component: kubelet, host: node-1}
    firstTimestamp: AGO_100000
    lastTimestamp: AGO_30
    count: 42
  - metadata: {name: b}
    involvedObject: {kind: Pod, namespace: RUN}
    type: Normal
    reason: Scheduled
    action: Bind
    reportingComponent: scheduler
    reportingInstance: one
    eventTime: "2020-01-01T00:00:00.000000Z"
    series: {count: 3, lastObservedTime: "2021-01-01T00:00:00.000000Z"}
  - {metadata: {name: c}, involvedObject: {namespace: RUN}, lastTimestamp: AGO_40}
api/v1/NS/configmaps:
  - {metadata: {name: a}, data: {x: "1"}, binaryData: {z: eA==}}
api/v1/NS/secrets:
  - {metadata: {name: a}, stringData: {x: "1"}}
api/v1/nodes:
  - metadata: {name: RUN-new, labels: {run: RUN}}
  - metadata: {name: RUN-ready, labels: {run: RUN, node-role.kubernetes.io/worker: "", kubernetes.io/role: edge}}
    spec: {unschedulable: true}
    status:
      conditions: [{type: Ready, status: "True"}]
      addresses: [{type: Hostname, address: h}, {type: InternalIP, address: 10.0.0.1}]
      nodeInfo: {kubeletVersion: v1.34.0, osImage: Some Linux, kernelVersion: "6.1", architecture: amd64, containerRuntimeVersion: "containerd://2"}
  - metadata: {name: RUN-lost, labels: {run: RUN}}
    status: {conditions: [{type: Ready, status: Unknown}]}
