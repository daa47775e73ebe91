# A prefill pool, beside workers.yaml's executors as the decode pool. kustomization.yaml says how to turn it on.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: prefill}
    spec:
      containers:
        - name: stage
          image: tokenbus-full
          args: [stage, executor]
          env:
            - {name: TOKENBUS_ALLOW_UNAUTHENTICATED, value: "1"}
            - {name: TOKENBUS_DEVICE, value: cuda}
            - {name: TOKENBUS_DISAGGREGATION_MODE, value: prefill}
            - {name: TOKENBUS_TRANSFER_PORT, value: "8998"}
            - name: TOKENBUS_TRANSFER_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: transfer, containerPort: 8998}
          resources:
            requests: {cpu: "4", memory: 32Gi}  # Caches wait in main memory until they are fetched.
            limits: {nvidia.com/gpu: 1}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: prefill
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: prefill}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: executor}
      ports:
        - {port: transfer}
---
# Like autoscaling.yaml, this needs KEDA. Without it, take this out and set the Deployment's replicas.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: prefill
spec:
  scaleTargetRef: {name: prefill}
  minReplicaCount: 1  # With none, the decode pool prefills, and nothing queues here.
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 600}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: max(avg_over_time(tokenbus_prefill_pool_queued_tokens{namespace="tokenbus"}[1m]))
        threshold: "16384"  # the prompt tokens that one executor should have on order
        ignoreNullValues: "false"
