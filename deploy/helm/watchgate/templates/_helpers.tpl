{{- define "watchgate.name" -}}
{{- $name := ternary .Release.Name (printf "%s-watchgate" .Release.Name) (contains "watchgate" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{/* For objects outside the release's namespace, where two releases must not collide. */}}
{{- define "watchgate.qualifiedName" -}}
{{ .Release.Namespace }}:{{ include "watchgate.name" . }}
{{- end }}

{{- define "watchgate.host" -}}
{{ include "watchgate.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "watchgate.selector" -}}
app.kubernetes.io/name: watchgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "watchgate.labels" -}}
{{ include "watchgate.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "watchgate.metadata" -}}
name: {{ include "watchgate.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "watchgate.labels" . | nindent 2 }}
{{- end }}

{{- define "watchgate.image" -}}
{{- $image := .Values.image -}}
{{- required "set image.repository to an image that you built from deploy/Dockerfile; none is published" $image.repository -}}
{{- if $image.digest }}@{{ $image.digest }}{{ else }}:{{ $image.tag | default .Chart.AppVersion }}{{ end -}}
{{- end }}

{{/* One of none, secret, certManager and generated. */}}
{{- define "watchgate.tlsSource" -}}
{{- if not .Values.tls.enabled }}none
{{- else if .Values.tls.secretName }}secret
{{- else if .Values.tls.certManager.issuerRef }}certManager
{{- else }}generated
{{- end }}
{{- end }}

{{- define "watchgate.tlsSecret" -}}
{{ .Values.tls.secretName | default (printf "%s-tls" (include "watchgate.name" .)) }}
{{- end }}

{{/* The bytes in a size that the schema allows. */}}
{{- define "watchgate.bytes" -}}
{{- $unit := regexFind "[A-Za-z]+$" . -}}
{{- $units := dict "M" 1000000 "G" 1000000000 "Mi" 1048576 "Gi" 1073741824 -}}
{{- mulf (trimSuffix $unit .) (get $units $unit) | int64 -}}
{{- end }}

{{/* A relist holds a kind twice, so the cache gets less than half of the memory. */}}
{{- define "watchgate.maxCacheBytes" -}}
{{- $memory := include "watchgate.bytes" .Values.resources.limits.memory -}}
{{- .Values.maxCacheBytes | default (printf "%dMi" (div (mul $memory 2) (mul 5 1048576))) -}}
{{- end }}

{{/* Flags that give callers 25% of the memory, and connections 15% at 64 KiB each. One that is
in extraArgs or env is left to those. */}}
{{- define "watchgate.callerLimits" -}}
{{- $memory := include "watchgate.bytes" .Values.resources.limits.memory -}}
{{- $limits := dict
  "max-total-caller-bytes" (printf "%dMi" (div $memory (mul 4 1048576)))
  "max-connections" (div (mul $memory 15) (mul 100 65536)) -}}
{{- range .Values.extraArgs }}
  {{- $_ := unset $limits (splitList "=" . | first | trimPrefix "--") }}
{{- end }}
{{- range .Values.env }}
  {{- $_ := unset $limits (trimPrefix "WATCHGATE_" .name | lower | replace "_" "-") }}
{{- end }}
{{- range $flag, $value := $limits }}
- --{{ $flag }}={{ $value }}
{{- end }}
{{- end }}

{{/* The flags that the values decide, as a YAML list. */}}
{{- define "watchgate.flags" -}}
{{- $host := ternary "[::]" "0.0.0.0" .Values.ipv6 -}}
- --listen={{ $host }}:7443
{{- if (.Values.kubeAPI).enabled }}
- --kube-listen={{ $host }}:6443
{{- end }}
- --admin-listen={{ $host }}:9090
- --auth={{ .Values.auth.mode }}
{{- with .Values.auth.audiences }}
- {{ printf "--audience=%s" (join "," .) | quote }}
{{- end }}
{{- if .Values.tls.enabled }}
- --tls-cert=/etc/watchgate/tls/tls.crt
- --tls-key=/etc/watchgate/tls/tls.key
{{- else }}
- --allow-plaintext
{{- end }}
{{- if .Values.tls.clientCAConfigMap }}
- --client-ca=/etc/watchgate/client-ca/ca.crt
{{- end }}
{{- with .Values.warm }}
- --warm={{ join "," . }}
{{- end }}
- --max-cache-bytes={{ include "watchgate.maxCacheBytes" . }}
- --max-stream-age={{ toString .Values.maxStreamAge | default (ternary "30m" "0" .Values.autoscaling.enabled) }}
- --drain-timeout={{ .Values.drainTimeoutSeconds }}s
- --log-format={{ .Values.log.format }}
- --log-level={{ .Values.log.level }}
{{- end }}

{{/* RBAC rules for a list of PLURAL.GROUP names. */}}
{{- define "watchgate.rules" -}}
{{- range . }}
{{- $parts := splitList "." . }}
- apiGroups: [{{ rest $parts | join "." | quote }}]
  resources: [{{ first $parts | quote }}]
  verbs: [list, watch]
{{- end }}
{{- end }}

{{/* The resources that are granted across the cluster, as a JSON list. */}}
{{- define "watchgate.clusterWide" -}}
{{- $rbac := .Values.rbac -}}
{{- concat (ternary $rbac.resources list (empty $rbac.namespaces)) $rbac.clusterResources | uniq | toJson -}}
{{- end }}
