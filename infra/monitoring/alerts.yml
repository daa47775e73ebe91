# Prometheus rules. Every gateway reports the totals of all of them, so a rule takes the maximum over
# gateways, and not the sum. Scrape them in a job named tokenbus. The limits on latency are yours to set.
groups:
  - name: tokenbus
    rules:
      - alert: TokenbusUnreachable
        expr: max(up{job="tokenbus"}) == 0 or absent(up{job="tokenbus"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers Prometheus.

      - alert: TokenbusBrokerAway
        expr: max by (model_name) (tokenbus_broker_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No gateway of {{ $labels.model_name }} can reach the broker. /health says if its disk is full.

      - alert: TokenbusStageDown
        expr: |
          max by (model_name, stage) (tokenbus_workers_ready - tokenbus_workers_stalled) <= 0
          and on (model_name) max by (model_name) (tokenbus_broker_up) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} has no working {{ $labels.stage }}."

      - alert: TokenbusRequestsFailing
        expr: |
          max by (model_name) (rate(tokenbus_request_success_total{finished_reason="error"}[5m]))
          / max by (model_name) (sum without (finished_reason) (rate(tokenbus_request_success_total[5m])))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the choices of {{ $labels.model_name }} end in an error."

      - alert: TokenbusTurningAway
        expr: |
          max by (model_name, reason) (
            rate(tokenbus_requests_refused_total{reason=~"overloaded|unavailable|error"}[5m])
          ) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} keeps refusing requests: {{ $labels.reason }}."

      - alert: TokenbusQueueLong
        expr: |
          histogram_quantile(0.95,
            max by (model_name, le) (rate(tokenbus_request_queue_time_seconds_bucket[5m]))
          ) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model_name }} wait over 10 s for a slot. Add executors.

      - alert: TokenbusStageLagging
        expr: |
          histogram_quantile(0.95, max by (model_name, stage, le) (
            rate(tokenbus_request_stage_seconds_bucket{stage=~"tokenize|output_processing|detokenize|send"}[5m])
          )) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model_name }} spend over 1 s in {{ $labels.stage }}. Run tokenbus backlog.

      - alert: TokenbusPreempting
        expr: max by (model_name) (rate(tokenbus_num_preemptions_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The KV cache of {{ $labels.model_name }} is too small for its load, so work is done twice.

      - alert: TokenbusTransfersFailing
        expr: max by (model_name) (rate(tokenbus_kv_transfer_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The decode pool of {{ $labels.model_name }} gets no caches for some prompts. See its log.

      - alert: TokenbusBusFaults
        expr: |
          max by (model_name, stage, event) (
            increase(tokenbus_bus_messages_total{event=~"errors|garbage|resubmitted"}[10m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.stage }} of {{ $labels.model_name }} has counted {{ $labels.event }}. See its log.

      - alert: TokenbusLeftPaused
        expr: max by (model_name) (tokenbus_generation_paused) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} is still paused. POST /continue_generation resumes it."
