{{- /* `helm upgrade --reuse-values` does not add a newer chart's defaults. */ -}}
{{- $service := .Values.service | default dict -}}
{{- $type := $service.type | default "ClusterIP" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "watchgate.metadata" . | nindent 2 }}
  {{- with $service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $type }}
  selector:
    {{- include "watchgate.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: 7443
      targetPort: grpc
      # A mesh must not read TLS as HTTP/2 because of the port's name.
      appProtocol: {{ ternary "tls" "grpc" .Values.tls.enabled }}
    {{- if (.Values.kubeAPI).enabled }}
    - name: kube
      port: 6443
      targetPort: kube
      appProtocol: tls
    {{- end }}
{{- if ne $type "ClusterIP" }}
---
# The admin port has no authentication, so it stays inside the cluster.
apiVersion: v1
kind: Service
metadata:
  {{- $metadata := include "watchgate.metadata" . | fromYaml }}
  {{- set $metadata "name" (printf "%s-admin" (trunc 57 $metadata.name)) | toYaml | nindent 2 }}
spec:
  selector:
    {{- include "watchgate.selector" . | nindent 4 }}
  ports:
{{- end }}
    - name: admin
      port: 9090
      targetPort: admin
      appProtocol: http
