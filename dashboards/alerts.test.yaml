# promtool test rules dashboards/alerts.test.yaml
# The series have one value a minute. In each test, the run "bad" should raise the alert and no other run should.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: no progress
    interval: 1m
    input_series:
      - {series: 'ray_elastic_fsdp_step_age_seconds{run="bad"}', values: 0+60x20}
      - {series: 'ray_elastic_fsdp_step_seconds{run="bad"}', values: 2x20}
      - {series: 'ray_elastic_fsdp_waiting{run="bad"}', values: 0x20}
      - {series: 'ray_elastic_fsdp_step_age_seconds{run="healthy"}', values: 1x20}
      - {series: 'ray_elastic_fsdp_step_age_seconds{run="long steps"}', values: 0+60x20}
      - {series: 'ray_elastic_fsdp_step_seconds{run="long steps"}', values: 1000x20}
      - {series: 'ray_elastic_fsdp_step_age_seconds{run="waiting"}', values: 0+60x20}
      - {series: 'ray_elastic_fsdp_waiting{run="waiting"}', values: 1x20}
      - {series: 'ray_elastic_fsdp_step_age_seconds{run="booting after a wait"}', values: 0+60x20}
      - {series: 'ray_elastic_fsdp_waiting{run="booting after a wait"}', values: 1x9 0x10}
      - {series: 'ray_elastic_fsdp_step_age_seconds{run="bad from the start"}', values: 0+60x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: ElasticFsdpNoProgress}
      - eval_time: 15m
        alertname: ElasticFsdpNoProgress
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations: {summary: bad has taken no step for 15m 0s}
          - exp_labels: {run: bad from the start, severity: critical}
            exp_annotations: {summary: bad from the start has taken no step for 15m 0s}

  - name: stale checkpoint
    interval: 1m
    input_series:
      - {series: 'ray_elastic_fsdp_step{run="bad"}', values: 0+30x30}
      - {series: 'ray_elastic_fsdp_checkpoint_step{run="bad"}', values: 0x30}
      - {series: 'ray_elastic_fsdp_step_seconds{run="bad"}', values: 2x30}
      - {series: 'ray_elastic_fsdp_checkpoint_interval_seconds{run="bad"}', values: 600x30}
      - {series: 'ray_elastic_fsdp_step{run="hourly"}', values: 0+30x30}
      - {series: 'ray_elastic_fsdp_checkpoint_step{run="hourly"}', values: 0x30}
      - {series: 'ray_elastic_fsdp_step_seconds{run="hourly"}', values: 2x30}
      - {series: 'ray_elastic_fsdp_checkpoint_interval_seconds{run="hourly"}', values: 3600x30}
      - {series: 'ray_elastic_fsdp_step{run="healthy"}', values: 0+30x30}
      - {series: 'ray_elastic_fsdp_checkpoint_step{run="healthy"}', values: 0x10 300x9 600x9}
      - {series: 'ray_elastic_fsdp_step_seconds{run="healthy"}', values: 2x30}
      - {series: 'ray_elastic_fsdp_checkpoint_interval_seconds{run="healthy"}', values: 600x30}
    alert_rule_test:
      - {eval_time: 25m, alertname: ElasticFsdpStaleCheckpoint}
      - eval_time: 30m
        alertname: ElasticFsdpStaleCheckpoint
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations: {summary: bad has 30m 0s of training that is in no checkpoint}

  - name: restart loop, across two drivers
    interval: 1m
    input_series:
      - {series: 'ray_elastic_fsdp_restarts{run="bad", cause="crash", WorkerId="1"}', values: 0 1 2 stale}
      - {series: 'ray_elastic_fsdp_restarts{run="bad", cause="crash", WorkerId="2"}', values: _ _ _ _ 2 3 4x30}
      - {series: 'ray_elastic_fsdp_restarts{run="bad", cause="new driver", WorkerId="2"}', values: _ _ _ _ 1x32}
      - {series: 'ray_elastic_fsdp_restarts{run="growing", cause="growth"}', values: 0+1x36}
      - {series: 'ray_elastic_fsdp_restarts{run="scaled", cause="scale"}', values: 0+1x36}
      - {series: 'ray_elastic_fsdp_restarts{run="old", cause="node lost"}', values: _ _ 90x34}
    alert_rule_test:
      - {eval_time: 5m, alertname: ElasticFsdpRestartLoop}
      - eval_time: 8m
        alertname: ElasticFsdpRestartLoop
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations: {summary: bad has restarted 5 times in 15 minutes}
      - {eval_time: 30m, alertname: ElasticFsdpRestartLoop}

  - name: below the minimum size
    interval: 1m
    input_series:
      - {series: 'ray_elastic_fsdp_waiting{run="bad"}', values: 0 1x15}
      - {series: 'ray_elastic_fsdp_min_workers{run="bad"}', values: 4x16}
      - {series: 'ray_elastic_fsdp_waiting{run="brief"}', values: 0 1x5 0x9}
      - {series: 'ray_elastic_fsdp_min_workers{run="brief"}', values: 4x16}
    alert_rule_test:
      - {eval_time: 9m, alertname: ElasticFsdpBelowMinimumSize}
      - eval_time: 12m
        alertname: ElasticFsdpBelowMinimumSize
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations: {summary: "bad is waiting: the cluster has no room for its minimum of 4 workers"}

  - name: slow node
    interval: 1m
    input_series:
      - {series: 'ray_elastic_fsdp_slow_nodes{run="bad"}', values: 0 2x14 0x5}
      - {series: 'ray_elastic_fsdp_slow_nodes{run="left it out"}', values: 0 1 0x19}
    alert_rule_test:
      - {eval_time: 9m, alertname: ElasticFsdpSlowNode}
      - eval_time: 12m
        alertname: ElasticFsdpSlowNode
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations: {summary: bad is held up by slow nodes (2); elastic-fsdp status names them}
      - {eval_time: 18m, alertname: ElasticFsdpSlowNode}

  - name: driver gone
    interval: 1m
    input_series:
      - {series: 'ray_elastic_fsdp_step{run="bad"}', values: 0+30x5 stale}
      - {series: 'ray_elastic_fsdp_remaining_seconds{run="bad"}', values: 900-60x5 stale}
      - {series: 'ray_elastic_fsdp_ending{run="bad"}', values: 0x5 stale}
      - {series: 'ray_elastic_fsdp_step{run="finished"}', values: 0+30x5 stale}
      - {series: 'ray_elastic_fsdp_remaining_seconds{run="finished"}', values: 310-60x5 stale}
      - {series: 'ray_elastic_fsdp_step{run="stopped"}', values: 0+30x5 stale}
      - {series: 'ray_elastic_fsdp_remaining_seconds{run="stopped"}', values: 900-60x5 stale}
      - {series: 'ray_elastic_fsdp_ending{run="stopped"}', values: 0x4 1 stale}
      - {series: 'ray_elastic_fsdp_step{run="resumed", WorkerId="1"}', values: 0+30x5 stale}
      - {series: 'ray_elastic_fsdp_remaining_seconds{run="resumed", WorkerId="1"}', values: 900-60x5 stale}
      - {series: 'ray_elastic_fsdp_step{run="resumed", WorkerId="2"}', values: _x10 100+30x15}
    alert_rule_test:
      - {eval_time: 12m, alertname: ElasticFsdpDriverGone}
      - eval_time: 20m
        alertname: ElasticFsdpDriverGone
        exp_alerts:
          - exp_labels: {run: bad, severity: critical}
            exp_annotations: {summary: bad has lost its driver with 10m 0s of training left}
