# Sample Prometheus alert rules for the metrics of `multitrans gateway --metrics ADDRESS`.
groups:
  - name: multitrans
    rules:
      - alert: MultitransSchedulerDown
        expr: multitrans_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The scheduler behind {{ $labels.instance }} does not answer."

      - alert: MultitransQueueNearlyFull
        expr: multitrans_class_queued / multitrans_class_queue_limit > 0.4
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Class {{ $labels.class }} has filled over 40% of its queue. `multitrans status` shows whose requests wait, and for which TP."

      - alert: MultitransClassStuck
        expr: multitrans_class_stuck == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Requests wait in class {{ $labels.class }}, and no conversation ends. `multitrans status` gives the cause and the remedy."

      - alert: MultitransRequestsFailing
        expr: >
          sum without (outcome) (rate(multitrans_requests_total{outcome=~"abended|timed_out|refused"}[5m]))
          / sum without (outcome) (rate(multitrans_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests for {{ $labels.tp }} fail. See `multitrans logs`."

      - alert: MultitransSlow
        expr: histogram_quantile(0.99, rate(multitrans_latency_seconds_bucket[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the conversations with {{ $labels.tp }} take more than a second."

      - alert: MultitransStoreDown
        expr: multitrans_durable_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} can't use the store of durable requests. `multitrans queue list` says why."

      - alert: MultitransBacklog
        expr: multitrans_durable_overdue_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: "A durable request to {{ $labels.tp }} has been due for over 15 minutes."

      - alert: MultitransDeadRequests
        expr: multitrans_durable_dead > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tp }} has dead requests. See `multitrans queue list --state dead`."

      - alert: MultitransInDoubt
        expr: multitrans_in_doubt_oldest_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: "A transaction has been {{ $labels.state }} for over 5 minutes, and may hold locks. See `multitrans xa list`."

      - alert: MultitransTransactionNeedsRepair
        expr: multitrans_in_doubt{state=~"damaged|unknown"} > 0
        labels: {severity: critical}
        annotations:
          summary: "A transaction is {{ $labels.state }}, and only a person can settle it. See `multitrans xa list`."

      - alert: MultitransRecoveryDown
        expr: multitrans_recovery_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Recovery fails at the resource {{ $labels.resource }}. See `multitrans status`."

      - alert: MultitransNeedsAttention
        expr: multitrans_warnings > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "`multitrans status` shows warnings on {{ $labels.instance }}."

      - alert: MultitransGatewayCrowded
        expr: multitrans_gateway_connections / multitrans_gateway_max_connections > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The gateway at {{ $labels.instance }} is near its max_connections."
