global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: nextcell
    static_configs:
      - targets: ["worker-1:9464", "worker-2:9464"]
    # Found only while it runs, so that its absence is no alert.
    dns_sd_configs:
      - {names: [worker-gpu], type: A, port: 9464}
