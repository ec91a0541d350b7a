apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "watchgate.metadata" . | nindent 2 }}
