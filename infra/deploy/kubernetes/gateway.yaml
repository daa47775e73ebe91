apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: gateway}
    spec:
      terminationGracePeriodSeconds: 135  # the sleep, the drain, and 10 s to part
      containers:
        - name: stage
          image: tokenbus-light
          args: [stage, gateway]
          env:
            - name: TOKENBUS_API_KEY
              valueFrom: {secretKeyRef: {name: tokenbus, key: api-key}}
            - name: TOKENBUS_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: tokenbus, key: admin-key, optional: true}}
            - {name: TOKENBUS_DRAIN_TIMEOUT, value: "120"}
          ports:
            - {name: http, containerPort: 8000}
          # SIGTERM closes the port, so it must wait until the Service has stopped sending connections.
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          resources:
            requests: {cpu: "1", memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: gateway}
