# A gateway that is private to one Pod. It serves a Unix socket, so it needs no certificate and no
# token, and reads what the Pod's service account may. Put your own images in place of both.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: controller
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: controller
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: controller}
subjects:
  - {kind: ServiceAccount, name: controller}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: controller
spec:
  selector:
    matchLabels: {app: controller}
  template:
    metadata:
      labels: {app: controller}
    spec:
      serviceAccountName: controller
      securityContext:
        runAsNonRoot: true
        # The socket is private to its owner, so both containers run as this user.
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: socket
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
      initContainers:
        - name: watchgate
          # This makes it a sidecar, which starts before the controller and stops after it.
          restartPolicy: Always
          image: watchgate:local
          imagePullPolicy: Never
          args:
            - serve
            - --listen=unix:/run/watchgate/socket
            - --admin-listen=0.0.0.0:9090
            - --max-cache-bytes=100Mi
            - --max-total-caller-bytes=64Mi
            - --max-connections=256
            - --log-format=json
          ports:
            - {name: admin, containerPort: 9090}
          startupProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 50m}
            limits: {memory: 256Mi}
          volumeMounts:
            - {name: socket, mountPath: /run/watchgate}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      containers:
        # The command line stands in for your controller.
        - name: controller
          image: watchgate:local
          imagePullPolicy: Never
          args: [watch, configmaps, --namespace=$(NAMESPACE)]
          env:
            - name: WATCHGATE_SERVER
              value: unix:/run/watchgate/socket
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          volumeMounts:
            - {name: socket, mountPath: /run/watchgate}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
