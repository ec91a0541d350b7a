{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "watchgate.metadata" $ | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "watchgate.selector" $ | nindent 6 }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  ingress:
    - ports: [{port: grpc}{{ if ($.Values.kubeAPI).enabled }}, {port: kube}{{ end }}]
      from:
        {{- toYaml .clients | nindent 8 }}
    {{- /* A rule without peers would allow everyone. */}}
    {{- with .scrapers }}
    - ports: [{port: admin}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
  {{- with .egress }}
  egress:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
