# Alerts on mori's metrics, for rule_files in prometheus.yml. They expect a report every two
# minutes. mori's own rules judge each report; the last group adds what only a series of them shows.
groups:
  - name: mori-findings
    rules:
      - alert: MoriRuleFails
        expr: mori_rule_status == 3
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.node }} {{ $labels.device }} fails {{ $labels.rule }}'
          description: "'mori diagnose' on that node gives the cause and the fix."
      - alert: MoriRuleWarns
        expr: mori_rule_status == 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} {{ $labels.device }} has a warning of {{ $labels.rule }}'
          description: "'mori diagnose' on that node gives the cause and the fix."
      - alert: MoriCheckIncomplete
        expr: mori_verdict == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'mori cannot finish its check on {{ $labels.instance }}'

  - name: mori-reports
    rules:
      - alert: MoriReportStale
        expr: time() - mori_last_run_timestamp_seconds > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The report of {{ $labels.instance }} is {{ $value | humanizeDuration }} old'
          description: The timer has stopped, or mori hangs in a driver or cannot write its file.
      # A node should have a report if it had one today, or if its exporter sees an AMD GPU.
      - alert: MoriReportMissing
        expr: >
          group by (job, instance) (
            last_over_time(mori_last_run_timestamp_seconds[1d])
            or node_hwmon_chip_names{chip_name="amdgpu"}
          ) unless on (job, instance) mori_last_run_timestamp_seconds
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} has no report from mori'
      - alert: MoriNoReports
        expr: absent(mori_last_run_timestamp_seconds)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No node has a report from mori

  - name: mori-trends
    rules:
      - alert: MoriLinkFlaps
        expr: increase(mori_nic_link_downs_total[1h]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} {{ $labels.device }} keeps losing its link'
      - alert: MoriLinkDamagesFrames
        expr: >
          (increase(mori_nic_link_errors_total[15m]) > 10
            or increase(mori_nic_fec_uncorrectable_blocks_total[15m]) > 0)
          unless increase(mori_nic_link_downs_total[20m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} {{ $labels.device }} loses data on a link that stays up'
      - alert: MoriLinkBitErrorRate
        expr: >
          rate(mori_nic_fec_corrected_bit_errors_total[15m])
          / (8 * mori_nic_link_bytes_per_second > 0) > 1e-5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} {{ $labels.device }} has a pre-FEC error rate above 1e-5'
      - alert: MoriGpuCorrectedErrors
        expr: increase(mori_gpu_ras_errors_total{kind="corrected"}[1h]) > 1000
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} {{ $labels.device }} gains over 1000 corrected errors an hour'
      # A power cap under load is no fault.
      - alert: MoriGpuThrottled
        expr: >
          rate(mori_gpu_throttled_cycles_total{cause!="power"}[15m])
          / ignoring (cause) group_left rate(mori_gpu_firmware_cycles_total[15m]) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.node }} {{ $labels.device }} is throttled by {{ $labels.cause }}'
