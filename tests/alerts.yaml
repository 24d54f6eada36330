# Cases for `promtool test rules`. Values are a minute apart. In each case no alert fires at the
# first time, and just the expected one at the second.
rule_files: [../charts/shunt/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'shunt_sync_failures_total{instance="bad"}', values: 0+1x30 }
      - { series: 'shunt_sync_failures_total{instance="well"}', values: 0 1x30 }
    promql_expr_test:
      - { eval_time: 10m, expr: &firing 'count by (alertname, instance, service) (ALERTS{alertstate="firing"})' }
      - { eval_time: 12m, expr: *firing, exp_samples: [{ labels: '{alertname="ShuntSyncsFail", instance="bad"}', value: 1 }] }
  - interval: 1m
    input_series:
      - { series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{instance="bad"}', values: 100x30 }
      - { series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{instance="well"}', values: 50x30 }
      - { series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{instance="bad"}', values: 0x30 }
      - { series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{instance="well"}', values: 0x30 }
    promql_expr_test:
      - { eval_time: 4m, expr: *firing }
      - { eval_time: 6m, expr: *firing, exp_samples: [{ labels: '{alertname="ShuntFallsBehind", instance="bad"}', value: 1 }] }
  - interval: 1m
    input_series:
      - { series: 'rest_client_requests_total{instance="bad", code="403"}', values: 0+1x30 }
      - { series: 'rest_client_requests_total{instance="well", code="200"}', values: 0+1x30 }
      - { series: 'rest_client_requests_total{instance="a-kubelet", code="403"}', values: 0+1x30 }
      - { series: 'shunt_build_info{instance="bad"}', values: 1x30 }
      - { series: 'shunt_build_info{instance="well"}', values: 1x30 }
    promql_expr_test:
      - { eval_time: 15m, expr: *firing }
      - { eval_time: 17m, expr: *firing, exp_samples: [{ labels: '{alertname="ShuntCannotWatch", instance="bad"}', value: 1 }] }
  - interval: 1m
    input_series:
      - { series: 'kubeproxy_network_programming_duration_seconds_bucket{instance="bad", le="10"}', values: 0x30 }
      - { series: 'kubeproxy_network_programming_duration_seconds_bucket{instance="well", le="10"}', values: 0+5x30 }
      - { series: 'kubeproxy_network_programming_duration_seconds_bucket{instance="bad", le="20"}', values: 0+5x30 }
      - { series: 'kubeproxy_network_programming_duration_seconds_bucket{instance="well", le="20"}', values: 0+5x30 }
      - { series: 'kubeproxy_network_programming_duration_seconds_bucket{instance="bad", le="+Inf"}', values: 0+5x30 }
      - { series: 'kubeproxy_network_programming_duration_seconds_bucket{instance="well", le="+Inf"}', values: 0+5x30 }
    promql_expr_test:
      - { eval_time: 15m, expr: *firing }
      - { eval_time: 17m, expr: *firing, exp_samples: [{ labels: '{alertname="ShuntProgramsSlowly", instance="bad"}', value: 1 }] }
  - interval: 1m
    input_series:
      - { series: 'shunt_repairs_total{instance="bad"}', values: 0+1x30 }
      - { series: 'shunt_repairs_total{instance="well"}', values: 0 1x30 }
    promql_expr_test:
      - { eval_time: 1m, expr: *firing }
      - { eval_time: 6m, expr: *firing, exp_samples: [{ labels: '{alertname="ShuntRulesKeepChanging", instance="bad"}', value: 1 }] }
  - interval: 1m
    input_series:
      - { series: 'shunt_config_refused{instance="bad"}', values: 1x30 }
      - { series: 'shunt_config_refused{instance="well"}', values: 0x30 }
    promql_expr_test:
      - { eval_time: 1m, expr: *firing }
      - { eval_time: 3m, expr: *firing, exp_samples: [{ labels: '{alertname="ShuntRefusesItsConfig", instance="bad"}', value: 1 }] }
  - interval: 1m
    input_series:
      - { series: 'shunt_skipped_objects', values: 0x5 1x30 }
    promql_expr_test:
      - { eval_time: 20m, expr: *firing }
      - { eval_time: 22m, expr: *firing, exp_samples: [{ labels: '{alertname="ShuntSkipsObjects"}', value: 1 }] }
  - interval: 1m
    input_series:
      - { series: 'shunt_fast_path_active{instance="bad"}', values: 0x30 }
      - { series: 'shunt_fast_path_active{instance="well"}', values: 1x30 }
    promql_expr_test:
      - { eval_time: 14m, expr: *firing }
      - { eval_time: 16m, expr: *firing, exp_samples: [{ labels: '{alertname="ShuntFastPathOff", instance="bad"}', value: 1 }] }
  - interval: 1m
    input_series:
      - { series: 'shunt_service_failed_connections_total{service="bad", reason="refused"}', values: 0+60x30 }
      - { series: 'shunt_service_failed_connections_total{service="mostly-well", reason="refused"}', values: 0+20x30 }
      - { series: 'shunt_service_failed_connections_total{service="quiet", reason="refused"}', values: 0+2x30 }
      - { series: 'shunt_service_connections_total{service="bad"}', values: 0+600x30 }
      - { series: 'shunt_service_connections_total{service="mostly-well"}', values: 0+600x30 }
      - { series: 'shunt_service_connections_total{service="quiet"}', values: 0+2x30 }
    promql_expr_test:
      - { eval_time: 5m, expr: *firing }
      - { eval_time: 10m, expr: *firing, exp_samples: [{ labels: '{alertname="ShuntServiceFails", service="bad"}', value: 1 }] }
  - interval: 1m
    input_series:
      - { series: 'shunt_service_failed_connections_total{service="bad", reason="policy"}', values: 0+300x30 }
      - { series: 'shunt_service_failed_connections_total{service="mostly-well", reason="policy"}', values: 0+60x30 }
      - { series: 'shunt_service_failed_connections_total{service="quiet", reason="policy"}', values: 0+2x30 }
      - { series: 'shunt_service_connections_total{service="bad"}', values: 0+600x30 }
      - { series: 'shunt_service_connections_total{service="mostly-well"}', values: 0+600x30 }
      - { series: 'shunt_service_connections_total{service="quiet"}', values: 0+2x30 }
    promql_expr_test:
      - { eval_time: 15m, expr: *firing }
      - { eval_time: 20m, expr: *firing, exp_samples: [{ labels: '{alertname="ShuntPolicyDropsClients", service="bad"}', value: 1 }] }
  - interval: 1m
    input_series:
      - { series: 'shunt_conntrack_entries{instance="bad"}', values: 900x30 }
      - { series: 'shunt_conntrack_entries{instance="well"}', values: 890x30 }
      - { series: 'shunt_conntrack_entries_limit{instance="bad"}', values: 1000x30 }
      - { series: 'shunt_conntrack_entries_limit{instance="well"}', values: 1000x30 }
      - { series: 'shunt_conntrack_entries{instance="unlimited"}', values: 900x30 }
      - { series: 'shunt_conntrack_entries_limit{instance="unlimited"}', values: 0x30 }
    promql_expr_test:
      - { eval_time: 0m, expr: *firing }
      - { eval_time: 1m, expr: *firing, exp_samples: [{ labels: '{alertname="ShuntConntrackNearlyFull", instance="bad"}', value: 1 }] }
  - interval: 1m
    input_series:
      - { series: 'shunt_masquerade_exhausted{instance="bad"}', values: _ _ 1x5 }
    promql_expr_test:
      - { eval_time: 1m, expr: *firing }
      - { eval_time: 2m, expr: *firing, exp_samples: [{ labels: '{alertname="ShuntMasqueradeOutOfPorts", instance="bad"}', value: 1 }] }
