# A patch that sends a Deployment's Kubernetes client through the gateway. Put in its container's name.
spec:
  template:
    spec:
      containers:
        - name: controller
          env:
            - {name: KUBERNETES_SERVICE_HOST, value: watchgate.watchgate.svc}
            - {name: KUBERNETES_SERVICE_PORT, value: "6443"}
          volumeMounts:
            - name: watchgate
              mountPath: /var/run/secrets/kubernetes.io/serviceaccount
              readOnly: true
      volumes:
        # What Kubernetes would mount there, but for the CA.
        - name: watchgate
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap:
                  name: watchgate-ca
                  items: [{key: ca.crt, path: ca.crt}]
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
