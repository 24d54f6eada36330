# A Prometheus rule file. The chart makes a PrometheusRule of it.
groups:
  - name: shunt
    rules:
      - alert: ShuntSyncsFail
        expr: rate(shunt_sync_failures_total[5m]) > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot program the kernel"
          description: Changes to Services do not reach this node. Its log has the cause.
      - alert: ShuntFallsBehind
        expr: >-
          kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds
          - kubeproxy_sync_proxy_rules_last_timestamp_seconds > 60
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has changes that wait for a sync"
          description: No sync has succeeded in the minute before the latest change.
      - alert: ShuntCannotWatch
        expr: sum by (instance) (rate(rest_client_requests_total{code!="200"}[5m])) > 0 and on (instance) shunt_build_info
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot read from the API server"
          description: It keeps routing by the last objects that it saw.
      - alert: ShuntProgramsSlowly
        expr: >-
          histogram_quantile(0.99,
          sum by (instance, le) (rate(kubeproxy_network_programming_duration_seconds_bucket[10m]))) > 10
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Endpoint changes take over 10 s to reach {{ $labels.instance }}"
          description: Compare with the sync duration to tell the node's share from the control plane's.
      - alert: ShuntRulesKeepChanging
        expr: increase(shunt_repairs_total[30m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "Something keeps changing shunt's rules on {{ $labels.instance }}"
          description: Look for a firewall manager or a second Service proxy on the node.
      - alert: ShuntRefusesItsConfig
        expr: shunt_config_refused == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} could not take the config file's settings"
          description: It runs with the old ones, and would fail after a restart. The Node's Events have the reason.
      - alert: ShuntSkipsObjects
        expr: max(shunt_skipped_objects) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Some Services or EndpointSlices cannot be programmed
          description: Any node's log names them.
      - alert: ShuntFastPathOff
        expr: shunt_fast_path_active == 0
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "The {{ $labels.layer }} layer is off on {{ $labels.instance }}"
          description: Traffic takes the nftables path. The log says what the node lacks.
  - name: shunt-traffic
    rules:
      - alert: ShuntServiceFails
        expr: >-
          (sum by (namespace, service, port, reason)
          (rate(shunt_service_failed_connections_total{reason!="policy"}[5m])) > 0.1)
          / ignoring (reason) group_left()
          sum by (namespace, service, port) (rate(shunt_service_connections_total[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the connections to
            {{ $labels.namespace }}/{{ $labels.service }} fail: {{ $labels.reason }}
          description: On a client's node, `shunt explain` says why, and names the backends.
      - alert: ShuntPolicyDropsClients
        expr: >-
          (sum by (namespace, service, port)
          (rate(shunt_service_failed_connections_total{reason="policy"}[5m])) > 0.1)
          / sum by (namespace, service, port) (rate(shunt_service_connections_total[5m])) > 0.25
        for: 15m
        labels: { severity: info }
        annotations:
          summary: >-
            Policy drops {{ $value | humanizePercentage }} of the connections to
            {{ $labels.namespace }}/{{ $labels.service }}
          description: On a node that drops, `shunt explain` says whether a source range or a Local policy does it.
      - alert: ShuntConntrackNearlyFull
        expr: shunt_conntrack_entries / (shunt_conntrack_entries_limit > 0) >= 0.9
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Conntrack is {{ $value | humanizePercentage }} full on {{ $labels.instance }}"
          description: A full table drops new connections. Raise conntrack.maxPerCore.
      - alert: ShuntMasqueradeOutOfPorts
        expr: shunt_masquerade_exhausted == 1
        labels: { severity: critical }
        annotations:
          summary: "Masquerade on {{ $labels.instance }} has run out of ports toward {{ $labels.backend }}"
          description: New connections to that backend are dropped. Add backends, or have clients reuse their connections.
