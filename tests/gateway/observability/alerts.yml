# For `promtool test rules`. In each case one model is in trouble, and another, if there is one, is not.
rule_files: [../../../infra/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tokenbus", instance="a"}', values: "0x30"}
      - {series: 'up{job="tokenbus", instance="b"}', values: "1x9 0x20"}
    promql_expr_test:
      - {expr: 'ALERTS', eval_time: 8m, exp_samples: []}
      - expr: sum by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="TokenbusUnreachable"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'up{job="tokenbus"}', values: "1x30"}
      - {series: 'tokenbus_broker_up{model_name="cut"}', values: "0x30"}
      - {series: 'tokenbus_workers_ready{model_name="cut", stage="executor"}', values: "0x30"}
      - {series: 'tokenbus_workers_stalled{model_name="cut", stage="executor"}', values: "0x30"}
      - {series: 'tokenbus_broker_up{model_name="bad"}', values: "1x30"}
      - {series: 'tokenbus_workers_ready{model_name="bad", stage="executor"}', values: "1x30"}
      - {series: 'tokenbus_workers_stalled{model_name="bad", stage="executor"}', values: "1x30"}
      - {series: 'tokenbus_request_success_total{model_name="bad", finished_reason="stop"}', values: "0+90x30"}
      - {series: 'tokenbus_request_success_total{model_name="bad", finished_reason="error"}', values: "0+9x30"}
      - {series: 'tokenbus_requests_refused_total{model_name="bad", reason="overloaded"}', values: "0+9x30"}
      - {series: 'tokenbus_request_queue_time_seconds_bucket{model_name="bad", le="60.0"}', values: "0+9x30"}
      - {series: 'tokenbus_request_queue_time_seconds_bucket{model_name="bad", le="+Inf"}', values: "0+9x30"}
      - {series: 'tokenbus_request_stage_seconds_bucket{model_name="bad", stage="send", le="5.0"}', values: "0+9x30"}
      - {series: 'tokenbus_request_stage_seconds_bucket{model_name="bad", stage="send", le="+Inf"}', values: "0+9x30"}
      - {series: 'tokenbus_num_preemptions_total{model_name="bad"}', values: "0+60x30"}
      - {series: 'tokenbus_bus_messages_total{model_name="bad", stage="gateway", event="errors"}', values: "0x25 1x4"}
      - {series: 'tokenbus_kv_transfer_failures_total{model_name="bad"}', values: "0+1x30"}
      - {series: 'tokenbus_kv_transfer_failures_total{model_name="good"}', values: "0x22 3x7"}
      - {series: 'tokenbus_generation_paused{model_name="bad"}', values: "1x30"}
      - {series: 'tokenbus_broker_up{model_name="good"}', values: "1x30"}
      - {series: 'tokenbus_workers_ready{model_name="good", stage="executor"}', values: "2x30"}
      - {series: 'tokenbus_workers_stalled{model_name="good", stage="executor"}', values: "1x30"}
      - {series: 'tokenbus_request_success_total{model_name="good", finished_reason="stop"}', values: "0+900x30"}
      - {series: 'tokenbus_request_success_total{model_name="good", finished_reason="error"}', values: "0+1x30"}
      - {series: 'tokenbus_requests_refused_total{model_name="good", reason="invalid"}', values: "0+9x30"}
      - {series: 'tokenbus_request_stage_seconds_bucket{model_name="good", stage="decode", le="5.0"}', values: "0+9x30"}
      - {series: 'tokenbus_request_stage_seconds_bucket{model_name="good", stage="decode", le="+Inf"}', values: "0+9x30"}
      - {series: 'tokenbus_generation_paused{model_name="good"}', values: "0x25 1x4"}
    promql_expr_test:
      - expr: sum by (alertname, model_name) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TokenbusBrokerAway", model_name="cut"}', value: 1}
          - {labels: '{alertname="TokenbusStageDown", model_name="bad"}', value: 1}
          - {labels: '{alertname="TokenbusRequestsFailing", model_name="bad"}', value: 1}
          - {labels: '{alertname="TokenbusTurningAway", model_name="bad"}', value: 1}
          - {labels: '{alertname="TokenbusQueueLong", model_name="bad"}', value: 1}
          - {labels: '{alertname="TokenbusStageLagging", model_name="bad"}', value: 1}
          - {labels: '{alertname="TokenbusPreempting", model_name="bad"}', value: 1}
          - {labels: '{alertname="TokenbusTransfersFailing", model_name="bad"}', value: 1}
          - {labels: '{alertname="TokenbusBusFaults", model_name="bad"}', value: 1}
          - {labels: '{alertname="TokenbusLeftPaused", model_name="bad"}', value: 1}
