groups:
  - name: kvrelay
    rules:
      - alert: KvRelayNoServer
        # The second half is for a router that has been left with no server at all.
        expr: |
          sum by (job, instance) (kvrelay_router_server_up) == 0
            or (up == 1) and on (job, instance) (
              last_over_time(kvrelay_router_server_up[1h]) unless on (job, instance) kvrelay_router_server_up
            )
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The router {{ $labels.instance }} has no server to send requests to.

      - alert: KvRelayRequestsFail
        expr: |
          sum by (job, model) (rate(kvrelay_requests_total{outcome=~"error|overloaded"}[5m]))
            / sum by (job, model) (rate(kvrelay_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of the requests for {{ $labels.model }} fail, or find the queue full.

      - alert: KvRelayServerDown
        expr: kvrelay_router_server_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The server {{ $labels.server }} fails the router's health checks.

      - alert: KvRelayQueueIsSlow
        expr: |
          histogram_quantile(0.9, sum by (job, model, le) (rate(kvrelay_request_queue_time_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the requests for {{ $labels.model }} wait over 5 s for admission. Add servers.

      # The faults of a pool cost time and never an answer, so none of them is critical.
      - alert: KvRelayPoolDegraded
        expr: avg_over_time(kvrelay_pool_degraded[5m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The server {{ $labels.instance }} cannot use its pool. Its log has the cause.

      - alert: KvRelayPagesRejected
        expr: increase(kvrelay_pool_pages_rejected_total[15m]) > 100
        labels: {severity: warning}
        annotations:
          summary: The server {{ $labels.instance }} has read many damaged pages from its pool.

      - alert: KvRelaySavesFail
        expr: rate(kvrelay_pool_save_failures_total[5m]) > 0.25 * rate(kvrelay_pool_pages_saved_total[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The pool refuses over a fifth of the pages from {{ $labels.instance }}.

      - alert: KvRelayCacheTooSmall
        expr: |
          sum by (job) (rate(kvrelay_cache_misses_total{reason="evicted"}[15m]))
            / sum by (job) (rate(kvrelay_requests_total[15m])) > 0.2
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Over a fifth of the requests compute a prefix that was evicted. A larger pool would keep it.
