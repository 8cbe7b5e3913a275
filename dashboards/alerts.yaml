# Each driver of a run has series of its own, so every rule first merges them by run.
groups:
  - name: elastic-fsdp
    rules:
      - alert: ElasticFsdpNoProgress
        expr: |
          max by (run) (ray_elastic_fsdp_step_age_seconds) > 600
          unless max by (run) (ray_elastic_fsdp_step_age_seconds) < 5 * max by (run) (ray_elastic_fsdp_step_seconds)
          unless max by (run) (max_over_time(ray_elastic_fsdp_waiting[10m])) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has taken no step for {{ $value | humanizeDuration }}"

      # By the work at risk, not by the checkpoint's age, which is also high after a wait or an overnight stop.
      - alert: ElasticFsdpStaleCheckpoint
        expr: |
          max by (run) ((ray_elastic_fsdp_step - ray_elastic_fsdp_checkpoint_step) * ray_elastic_fsdp_step_seconds)
          > 2 * max by (run) (ray_elastic_fsdp_checkpoint_interval_seconds) + 300
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has {{ $value | humanizeDuration }} of training that is in no checkpoint"

      - record: run:elastic_fsdp_setbacks:sum
        expr: sum by (run) (max by (run, cause) (ray_elastic_fsdp_restarts{cause!~"growth|scale"}))

      - alert: ElasticFsdpRestartLoop
        expr: run:elastic_fsdp_setbacks:sum - min_over_time(run:elastic_fsdp_setbacks:sum[15m]) >= 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has restarted {{ $value }} times in 15 minutes"

      - alert: ElasticFsdpBelowMinimumSize
        expr: max by (run) (ray_elastic_fsdp_min_workers and ray_elastic_fsdp_waiting == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} is waiting: the cluster has no room for its minimum of {{ $value }} workers"

      # The job leaves a slow node at once where that pays, so this is one that it is better off keeping.
      - alert: ElasticFsdpSlowNode
        expr: max by (run) (ray_elastic_fsdp_slow_nodes) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} is held up by slow nodes ({{ $value }}); elastic-fsdp status names them"

      # A dead driver's series simply end, which silences all of the above.
      - alert: ElasticFsdpDriverGone
        expr: |
          last_over_time((max by (run) (ray_elastic_fsdp_remaining_seconds))[1h:15s]) > 120
          unless last_over_time((max by (run) (ray_elastic_fsdp_ending))[1h:15s]) == 1
          unless max by (run) (ray_elastic_fsdp_step)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has lost its driver with {{ $value | humanizeDuration }} of training left"
