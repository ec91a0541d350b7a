# Prometheus rules. They also fit under the `spec` of a PrometheusRule.
groups:
  - name: watchgate
    rules:
      - alert: WatchgateDown
        expr: absent(up{job="watchgate"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica answers scrapes.
      - alert: WatchgateStale
        expr: watchgate_informers{state="stale"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} serves old {{ $labels.resource }}."
      - alert: WatchgateKindsNotLoaded
        expr: watchgate_kinds_wanted > watchgate_kinds_running
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Clients of {{ $labels.instance }} wait for a kind that does not load."
      - alert: WatchgateRefusing
        expr: increase(watchgate_refusals_total{reason=~"GATEWAY_FORBIDDEN|LIMIT_EXCEEDED"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses calls with {{ $labels.reason }}."
      - alert: WatchgateReviewsUnanswered
        expr: rate(watchgate_reviews_total{result="unanswered"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot check its callers, and withholds data."
      - alert: WatchgateSubscribersFallBehind
        expr: rate(watchgate_snapshots_total{reason="FELL_BEHIND"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Clients of {{ $labels.instance }} keep falling out of its history."
      - alert: WatchgateRelisting
        expr: increase(watchgate_relists_total[30m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps listing {{ $labels.resource }} again."
