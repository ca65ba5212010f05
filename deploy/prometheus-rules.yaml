# For a Prometheus that scrapes the collector's /metrics as the job "tailgauge".
# If tailgauge also has an Alertmanager destination, drop the second group, or each alert arrives twice.
groups:
  - name: tailgauge-itself
    rules:
      - alert: TailgaugeDown
        expr: up{job="tailgauge"} == 0 or absent(up{job="tailgauge"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: tailgauge does not answer, so nothing is watched
      - alert: TailgaugeGaugesMissing
        expr: up{job="tailgauge"} == 1 unless on (job, instance) tailgauge_config_ok
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: tailgauge answers but exports no state; check its database
      - alert: TailgaugeStalled
        expr: tailgauge_stalled == 1
        labels: {severity: critical}
        annotations:
          summary: "tailgauge's {{ $labels.part }} is stalled; run `tailgauge alerts list`"
      - alert: TailgaugeConfigRejected
        expr: tailgauge_config_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: tailgauge runs on its old config; run `tailgauge config check`

  - name: tailgauge-service
    rules:
      # The collector has already applied each objective's burn windows, and the silences.
      - alert: InferenceAlert
        expr: tailgauge_alerts_firing{simulated="false"} > 0
        labels: {severity: "{{ $labels.level }}"}
        annotations:
          summary: "{{ $labels.alert }} on {{ or $labels.deployment $labels.node \"the fleet\" }}; run `tailgauge alerts list`"
      - alert: InferenceSlowdown
        expr: tailgauge_slowdown_ratio{simulated="false"} > 1.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }} on {{ $labels.replica }} is {{ $value | printf \"%.1f\" }}× slower than its load explains"
      - alert: InferenceBudgetSpent
        expr: tailgauge_error_budget_left_ratio{contractual="true", simulated="false"} < 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.objective }} has spent its error budget"
      - alert: InferenceVerdictMissing
        expr: tailgauge_objective_verdict{contractual="true", simulated="false", verdict="too_little_data"} == 1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.objective }} cannot be judged; run `tailgauge objectives`"
