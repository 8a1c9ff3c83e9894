apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "seamline.name" . }}-migrate
  labels: {{- include "seamline.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {{- include "seamline.labels" . | nindent 8 }}
        app.kubernetes.io/component: migrate
    spec:
      {{- include "seamline.pod" (dict "root" . "part" .Values.api) | trim | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: migrate
          args: [migrate]
          {{- include "seamline.container" (dict "root" . "part" .Values.api "image" "api") | trim | nindent 10 }}
