{{- /* An RBAC object, up to its rules or its role. Takes root, kind, name and maybe namespace. */ -}}
{{- define "watchgate.rbacHead" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}
metadata:
  name: {{ include "watchgate.qualifiedName" .root }}:{{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "watchgate.labels" .root | nindent 4 }}
{{- end }}

{{- $rbac := .Values.rbac }}
{{- $prefix := include "watchgate.qualifiedName" . }}
{{- $gateway := list (dict "kind" "ServiceAccount" "name" (include "watchgate.name" .) "namespace" .Release.Namespace) }}
{{- if $rbac.create }}

{{- with include "watchgate.clusterWide" . | fromJsonArray }}
{{- include "watchgate.rbacHead" (dict "root" $ "kind" "ClusterRole" "name" "read") }}
rules:
  {{- include "watchgate.rules" . | trim | nindent 2 }}
  # Its UID tells this cluster from others.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
{{- include "watchgate.rbacHead" (dict "root" $ "kind" "ClusterRoleBinding" "name" "read") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ $prefix }}:read"}
subjects:
  {{- toYaml $gateway | nindent 2 }}
{{- end }}

{{- range $rbac.namespaces }}
{{- include "watchgate.rbacHead" (dict "root" $ "kind" "Role" "name" "read" "namespace" .) }}
rules:
  {{- include "watchgate.rules" $rbac.resources | trim | nindent 2 }}
{{- include "watchgate.rbacHead" (dict "root" $ "kind" "RoleBinding" "name" "read" "namespace" .) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "{{ $prefix }}:read"}
subjects:
  {{- toYaml $gateway | nindent 2 }}
{{- end }}

{{- if eq .Values.auth.mode "kubernetes" }}
{{- include "watchgate.rbacHead" (dict "root" $ "kind" "ClusterRoleBinding" "name" "review") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}
subjects:
  {{- toYaml $gateway | nindent 2 }}

{{- include "watchgate.rbacHead" (dict "root" $ "kind" "ClusterRole" "name" "status") }}
rules:
  - apiGroups: [watchgate]
    resources: [status]
    verbs: [get]
{{- with $rbac.statusReaders }}
{{- include "watchgate.rbacHead" (dict "root" $ "kind" "ClusterRoleBinding" "name" "status") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ $prefix }}:status"}
subjects:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- end }}
