# kubectl apply -k infra/deploy, once the secret exists. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokenbus

resources:
  - kubernetes/nats.yaml
  - kubernetes/gateway.yaml
  - kubernetes/workers.yaml
  - kubernetes/autoscaling.yaml  # needs KEDA and the Prometheus Operator
  # - kubernetes/prefill-pool.yaml  # with the setting below

patches:
  - path: kubernetes/every-stage.yaml
    target: {kind: Deployment}

# Push both images, and name them here.
images:
  - {name: tokenbus-light, newName: registry.example/tokenbus, newTag: light}
  - {name: tokenbus-full, newName: registry.example/tokenbus, newTag: full}

configMapGenerator:
  - name: settings  # of every stage
    literals:
      - TOKENBUS_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - TOKENBUS_PROBE_PORT=8080
      # - TOKENBUS_DISAGGREGATION_MODE=decode  # with prefill-pool.yaml
  - name: nats
    files: [nats.conf]
