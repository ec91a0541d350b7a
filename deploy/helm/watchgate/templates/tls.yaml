{{- $name := include "watchgate.name" . }}
{{- $secret := include "watchgate.tlsSecret" . }}
{{- $source := include "watchgate.tlsSource" . }}
{{- $host := include "watchgate.host" . }}
{{- $serviceNames := list $name (trimSuffix ".svc" $host) $host (printf "%s.cluster.local" $host) }}
{{- $names := concat $serviceNames .Values.tls.extraNames | uniq }}

{{- if eq $source "certManager" }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "watchgate.metadata" . | nindent 2 }}
spec:
  secretName: {{ $secret }}
  dnsNames: {{ toJson $names }}
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  issuerRef:
    {{- toYaml .Values.tls.certManager.issuerRef | nindent 4 }}
{{- end }}

{{- if eq $source "generated" }}
{{- /* Clients hold copies of the authority, so an upgrade keeps it. */}}
{{- $days := 3650 }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace $secret }}
{{- $data := $installed.data | default dict }}
{{- if not (hasKey $data "ca.key") }}
  {{- $ca := genCA "watchgate-ca" $days }}
  {{- $data = dict "ca.crt" (b64enc $ca.Cert) "ca.key" (b64enc $ca.Key) }}
{{- end }}
{{- $signedNames := join "," $names | b64enc }}
{{- if ne (get $data "names") $signedNames }}
  {{- $ca := buildCustomCert (get $data "ca.crt") (get $data "ca.key") }}
  {{- /* Each handshake takes a signature, and one with P-256 is far cheaper than with RSA. */}}
  {{- $leaf := genSignedCertWithKey $name nil $names $days $ca (genPrivateKey "ecdsa") }}
  {{- $data = merge (dict "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) "names" $signedNames) $data }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secret }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "watchgate.labels" . | nindent 4 }}
type: kubernetes.io/tls
data:
  {{- toYaml $data | nindent 2 }}
---
# The authority alone, for those who may not read the Secret.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-ca
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "watchgate.labels" . | nindent 4 }}
data:
  ca.crt: {{ get $data "ca.crt" | b64dec | quote }}
{{- end }}
