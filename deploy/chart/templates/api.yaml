{{- $name := include "seamline.name" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-api
  labels: {{- include "seamline.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.api.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{- include "seamline.labels" . | nindent 6 }}
      app.kubernetes.io/component: api
  template:
    metadata:
      labels: {{- include "seamline.labels" . | nindent 8 }}
        app.kubernetes.io/component: api
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      {{- include "seamline.pod" (dict "root" . "part" .Values.api) | trim | nindent 6 }}
      terminationGracePeriodSeconds: 40
      containers:
        - name: api
          {{- include "seamline.container" (dict "root" . "part" .Values.api "image" "api") | trim | nindent 10 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 10
          # Requests keep coming until every node has heard that the pod is going.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "seamline.labels" . | nindent 4 }}
spec:
  selector: {{- include "seamline.labels" . | nindent 4 }}
    app.kubernetes.io/component: api
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-api
  labels: {{- include "seamline.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "seamline.labels" . | nindent 6 }}
      app.kubernetes.io/component: api
