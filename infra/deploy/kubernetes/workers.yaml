# The stages behind the gateway. Each hands its work on within seconds of SIGTERM, so the default grace will do.
# autoscaling.yaml sets the replicas of the first two. The others share --output-partitions, 4 by default.
# They need no key, since their only port is the probe's.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenizer
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: tokenizer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: tokenizer}
    spec:
      containers:
        - name: stage
          image: tokenbus-light
          args: [stage, tokenizer]
          env:
            - {name: TOKENBUS_ALLOW_UNAUTHENTICATED, value: "1"}
          resources:
            requests: {cpu: "1", memory: 1Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: executor
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: executor}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: executor}
    spec:
      containers:
        - name: stage
          image: tokenbus-full
          args: [stage, executor]
          env:
            - {name: TOKENBUS_ALLOW_UNAUTHENTICATED, value: "1"}
            - {name: TOKENBUS_DEVICE, value: cuda}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: output-processor
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: output-processor}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: output-processor}
    spec:
      containers:
        - name: stage
          image: tokenbus-light
          args: [stage, output-processor]
          env:
            - {name: TOKENBUS_ALLOW_UNAUTHENTICATED, value: "1"}
          resources:
            requests: {cpu: "1", memory: 512Mi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: detokenizer
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: detokenizer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenbus, app.kubernetes.io/component: detokenizer}
    spec:
      containers:
        - name: stage
          image: tokenbus-light
          args: [stage, detokenizer]
          env:
            - {name: TOKENBUS_ALLOW_UNAUTHENTICATED, value: "1"}
          resources:
            requests: {cpu: "1", memory: 512Mi}
