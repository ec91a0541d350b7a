apiVersion: v1
kind: Service
metadata:
  {{- include "watchgate.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "watchgate.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: 7443
      targetPort: grpc
      # A mesh must not read TLS as HTTP/2 because of the port's name.
      appProtocol: {{ ternary "tls" "grpc" .Values.tls.enabled }}
    - name: admin
      port: 9090
      targetPort: admin
      appProtocol: http
