# Prometheus scrapes the gateways, and KEDA keeps a replica for each `threshold` of a query's value.
# Every gateway reports the totals of all, hence `max`. While a query has no value, the count stays as it is.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gateway
spec:
  jobLabel: app.kubernetes.io/name  # The alerts expect the job `tokenbus`.
  selector:
    matchLabels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: gateway}
  podMetricsEndpoints:
    - port: http
      interval: 10s
      authorization:
        credentials: {name: tokenbus, key: api-key}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: executor
spec:
  scaleTargetRef: {name: executor}
  minReplicaCount: 1  # Without an executor, gateways refuse requests, and no backlog forms.
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 600}  # A model is slow to load again.
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # The backlog alone would be 0 with just enough executors, and so take them away again.
        # More GPUs do nothing for a backlog that comes of a pause.
        query: |
          sum(
            max by (model_name) (avg_over_time(tokenbus_num_requests_waiting{namespace="tokenbus"}[1m]))
            + max by (model_name) (avg_over_time(tokenbus_num_requests_running{namespace="tokenbus"}[1m]))
            unless max by (model_name) (tokenbus_generation_paused{namespace="tokenbus"}) == 1
          )
        threshold: "128"  # the samples that one executor should run at once
        ignoreNullValues: "false"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tokenizer
spec:
  scaleTargetRef: {name: tokenizer}
  minReplicaCount: 2
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: max(avg_over_time(tokenbus_bus_backlog{namespace="tokenbus", queue="requests"}[1m]))
        threshold: "8"
        ignoreNullValues: "false"
