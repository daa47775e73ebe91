# One broker, with the log on a volume. Streams pause while it restarts. To survive the loss of its disk or
# zone, run a NATS cluster instead, and set TOKENBUS_NATS_REPLICAS=3.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nats
spec:
  serviceName: nats
  selector:
    matchLabels: {app.kubernetes.io/name: nats}
  template:
    metadata:
      labels: {app.kubernetes.io/name: nats}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: nats
          image: nats:2.10-alpine
          command: [nats-server, --config, /etc/nats/tokenbus/nats.conf]
          env:
            - name: NATS_TOKEN
              valueFrom: {secretKeyRef: {name: tokenbus, key: nats-token}}
            - {name: NATS_QUOTED_TOKEN, value: '"$(NATS_TOKEN)"'}
          ports:
            - {name: client, containerPort: 4222}
            - {name: monitor, containerPort: 8222}
          startupProbe:  # It reads its streams back first.
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/nats/tokenbus}
            - {name: log, mountPath: /data}
      volumes:
        - {name: config, configMap: {name: nats}}
  volumeClaimTemplates:
    - metadata:
        name: log  # holds prompts and replies
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: nats
spec:
  selector: {app.kubernetes.io/name: nats}
  ports:
    - {name: client, port: 4222, targetPort: client}
---
# Whoever reaches the broker with its token reads every prompt, and its monitoring port asks for none.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nats
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: nats}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: tokenbus}
      ports:
        - {port: client}
