# A broker, and a service for each stage. docs/deployment.md says how to run and scale it.
name: tokenbus

x-settings: &settings
  TOKENBUS_MODEL: ${TOKENBUS_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  TOKENBUS_NATS_URL: nats://${NATS_TOKEN:?Set it to a secret of letters and digits}@nats:4222
  TOKENBUS_PROBE_PORT: "8080"

x-worker: &worker
  build: {context: ../.., dockerfile: infra/deploy/Dockerfile, target: light}
  environment:
    <<: *settings
    TOKENBUS_ALLOW_UNAUTHENTICATED: "1"  # Their only port is the probe's. The gateway does not get this.
    HF_TOKEN:
  volumes: ["cache:/home/tokenbus/.cache"]
  tmpfs: [/tmp]
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    nats: {condition: service_healthy}
  healthcheck:
    test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/ready'); exit(c.getresponse().status != 200)"]
    interval: 5s
    timeout: 5s
    start_period: 1h  # to download and load a model

services:
  nats:
    image: nats:2.10-alpine
    command: [nats-server, --config, /etc/nats/tokenbus/nats.conf]
    environment:
      NATS_QUOTED_TOKEN: '"${NATS_TOKEN}"'
    volumes: ["./nats.conf:/etc/nats/tokenbus/nats.conf:ro", "log:/data"]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 2s
      start_period: 5m

  gateway:
    <<: *worker
    command: [stage, gateway]
    environment:
      <<: *settings
      TOKENBUS_API_KEY: ${TOKENBUS_API_KEY:?Set it to the key that clients must send}
      TOKENBUS_ADMIN_KEY:
      TOKENBUS_DRAIN_TIMEOUT: "120"
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    stop_grace_period: 130s
    # So it is stopped first, and the others finish its open replies.
    depends_on:
      tokenizer: {condition: service_started}
      executor: {condition: service_started}
      output-processor: {condition: service_started}
      detokenizer: {condition: service_started}

  tokenizer:
    <<: *worker
    command: [stage, tokenizer]

  executor:
    <<: *worker
    build: {context: ../.., dockerfile: infra/deploy/Dockerfile, target: full}
    command: [stage, executor]

  output-processor:
    <<: *worker
    command: [stage, output-processor]

  detokenizer:
    <<: *worker
    command: [stage, detokenizer]

volumes:
  log:  # holds prompts and replies
  cache:  # models and compiled kernels
