# What the five stages' Deployments share. kustomization.yaml merges it into each.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-stage
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 3600  # to download and load a model
  template:
    spec:
      # Otherwise a Service named tokenbus would set TOKENBUS_PORT.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: stage
          envFrom:
            - configMapRef: {name: settings}
          env:
            - name: NATS_TOKEN
              valueFrom: {secretKeyRef: {name: tokenbus, key: nats-token}}
            - name: TOKENBUS_NATS_URL
              value: nats://$(NATS_TOKEN)@nats:4222
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: tokenbus, key: hf-token, optional: true}}
          ports:
            - {name: probe, containerPort: 8080}
          # /live passes while a model loads, so the start-up probe only waits for Python.
          startupProbe:
            httpGet: {path: /live, port: probe}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: probe}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: probe}
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /home/tokenbus}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: home, emptyDir: {}}  # models and compiled kernels
        - {name: tmp, emptyDir: {}}
