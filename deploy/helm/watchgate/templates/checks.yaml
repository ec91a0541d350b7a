{{- /* Refuses what the schema cannot: values that would install, and then not work. */ -}}

{{- $rbac := .Values.rbac }}
{{- $clusterScoped := list "namespaces" "nodes" "persistentvolumes" }}
{{- $core := concat $clusterScoped (list "configmaps" "endpoints" "events" "limitranges" "persistentvolumeclaims" "pods" "podtemplates" "replicationcontrollers" "resourcequotas" "secrets" "serviceaccounts" "services") }}
{{- range concat $rbac.resources $rbac.clusterResources }}
  {{- if not (or (contains "." .) (has . $core)) }}
    {{- fail (printf "rbac: %q is not a core resource; write its plural and group, as in deployments.apps" .) }}
  {{- end }}
  {{- if regexMatch `^[^.]+\.v[0-9]+((alpha|beta)[0-9]+)?(\.|$)` . }}
    {{- fail (printf "rbac: %q has a version; write only its plural and group, as in deployments.apps" .) }}
  {{- end }}
{{- end }}
{{- range $rbac.resources }}
  {{- if and $rbac.namespaces (has . $clusterScoped) }}
    {{- fail (printf "rbac.resources: %s cannot be granted by namespace; move it to rbac.clusterResources" .) }}
  {{- end }}
{{- end }}

{{- $clusterWide := include "watchgate.clusterWide" . | fromJsonArray }}
{{- range .Values.warm }}
  {{- $resource := splitList ":" . | first | base }}
  {{- $granted := $clusterWide }}
  {{- if has (dir .) $rbac.namespaces }}
    {{- $granted = concat $clusterWide $rbac.resources }}
  {{- end }}
  {{- $wholeGroup := regexReplaceAll "^[^.]+" $resource "*" }}
  {{- if and $rbac.create (not (has $resource $granted)) (not (has $wholeGroup $granted)) }}
    {{- fail (printf "warm: no replica would get ready, as %q is not among the resources that rbac grants there: %v" . $granted) }}
  {{- end }}
{{- end }}

{{- $tls := .Values.tls }}
{{- if and $tls.secretName $tls.certManager.issuerRef }}
  {{- fail "set only one of tls.secretName and tls.certManager.issuerRef" }}
{{- end }}
{{- if and $tls.secretName $tls.extraNames }}
  {{- fail "tls.extraNames cannot change the certificate in tls.secretName" }}
{{- end }}
{{- if and (not $tls.enabled) (or $tls.secretName $tls.certManager.issuerRef $tls.extraNames $tls.clientCAConfigMap) }}
  {{- fail "tls.enabled is false, so the other values under tls must be empty" }}
{{- end }}
{{- if and .Values.auth.audiences (eq .Values.auth.mode "none") }}
  {{- fail "auth.audiences needs auth.mode=kubernetes" }}
{{- end }}
{{- if and (.Values.kubeAPI).enabled (or (not $tls.enabled) (eq .Values.auth.mode "none")) }}
  {{- fail "kubeAPI.enabled needs tls.enabled and auth.mode=kubernetes" }}
{{- end }}

{{- $limit := .Values.resources.limits.memory }}
{{- $memory := include "watchgate.bytes" $limit | int64 }}
{{- $cache := include "watchgate.maxCacheBytes" . }}
{{- if lt $memory 64000000 }}
  {{- fail (printf "resources.limits.memory: %s is too little; give at least 64Mi" $limit) }}
{{- end }}
{{- if gt (mul (include "watchgate.bytes" $cache) 2) $memory }}
  {{- fail (printf "maxCacheBytes (%s) is more than half of resources.limits.memory (%s), so a relist could exhaust the memory" $cache $limit) }}
{{- end }}

{{- with .Values.networkPolicy }}
  {{- if and .enabled (not .clients) }}
    {{- fail "networkPolicy.clients is empty, so no client could connect" }}
  {{- end }}
  {{- if and .enabled $.Values.serviceMonitor.enabled (not .scrapers) }}
    {{- fail "networkPolicy.scrapers is empty, so Prometheus could not follow the ServiceMonitor" }}
  {{- end }}
  {{- if and (not .enabled) (or .clients .scrapers .egress) }}
    {{- fail "networkPolicy.enabled is false, so the other values under networkPolicy must be empty" }}
  {{- end }}
{{- end }}

{{- $volumes := list }}
{{- range .Values.extraVolumes }}
  {{- if has .name (concat $volumes (list "tls" "client-ca")) }}
    {{- fail (printf "extraVolumes: the name %q is taken" .name) }}
  {{- end }}
  {{- $volumes = append $volumes .name }}
{{- end }}
{{- range .Values.extraVolumeMounts }}
  {{- if not (has .name $volumes) }}
    {{- fail (printf "extraVolumeMounts: %q is not among extraVolumes" .name) }}
  {{- end }}
{{- end }}

{{- with .Values.autoscaling }}
  {{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) }}
    {{- fail "autoscaling.minReplicas is more than autoscaling.maxReplicas" }}
  {{- end }}
  {{- if and .enabled (not (or ($.Values.resources.requests).cpu $.Values.resources.limits.cpu)) }}
    {{- fail "autoscaling needs resources.requests.cpu" }}
  {{- end }}
{{- end }}

{{- range $flag := include "watchgate.flags" . | fromYamlArray }}
  {{- range $.Values.extraArgs }}
    {{- if eq (splitList "=" . | first) (splitList "=" $flag | first) }}
      {{- fail (printf "extraArgs: %s repeats %s, which the chart sets from its values" . $flag) }}
    {{- end }}
  {{- end }}
{{- end }}
