apiVersion: 1
providers:
  - {name: nextcell, type: file, options: {path: /etc/grafana/dashboards}}
