rule_files: [../../deploy/alerts.yml]
tests:
  - name: a healthy hour fires nothing
    interval: 1m
    input_series:
      - {series: 'up{job="nextcell"}', values: 1x70}
      - {series: nextcell_ready, values: 1x30 0 0 1x38}
      - {series: nextcell_lag, values: 500x70}
      - {series: nextcell_warming, values: 0x70}
      - {series: nextcell_rekey_lag, values: 0x70}
      - {series: nextcell_target_error, values: 0.2x70}
      - {series: 'nextcell_inputs_total{fate="prediction"}', values: 0+1000x70}
      - {series: 'nextcell_labels_total{decision="prediction",guess="wrong"}', values: 0+210x70}
      - {series: 'nextcell_labels_total{decision="prediction",guess="right"}', values: 0+790x70}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 70m, exp_samples: []}
  - name: each kind of real trouble pages
    interval: 1m
    input_series:
      - {series: nextcell_ready, values: 0x70}
      - {series: nextcell_lag, values: 0+5000x70}
      - {series: nextcell_warming, values: 0x70}
      - {series: nextcell_rekey_lag, values: 0x70}
      - {series: nextcell_target_error, values: 0.2x70}
      - {series: 'nextcell_inputs_total{fate="prediction"}', values: 0+1000x70}
      - {series: 'nextcell_labels_total{decision="prediction",guess="wrong"}', values: 0+300x70}
      - {series: 'nextcell_labels_total{decision="prediction",guess="right"}', values: 0+700x70}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing", severity="page"})
        eval_time: 60m
        exp_samples: [{labels: "{}", value: 3}]
