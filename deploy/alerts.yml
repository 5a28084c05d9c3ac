# Example rules for Prometheus. docs/metrics.md describes the series.
groups:
  - name: ikeep
    rules:
      - alert: IkeepTunnelDown
        expr: ikeep_tunnel_state{state=~"connecting|silent|broken"} or ikeep_tunnel_state{state="waiting", cause!="none"}
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Tunnel {{ $labels.name }} is {{ $labels.state }} ({{ $labels.cause }}). `ikeep status` gives the next step."

      - alert: IkeepTunnelAtRisk
        expr: ikeep_tunnel_state{state="up"}
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Tunnel {{ $labels.name }} is up, but will not stay so ({{ $labels.cause }}). `ikeep status` gives the next step."

      - alert: IkeepTunnelOneWay
        expr: |
          rate(ikeep_tunnel_packets_total{direction="out"}[5m]) > 0
          and ignoring (direction) rate(ikeep_tunnel_packets_total{direction="in"}[5m]) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Tunnel {{ $labels.name }} sends and receives nothing. A firewall may drop ESP."

      # A node that is not the gateway has no primary and no tunnels, which is normal.
      - alert: IkeepPrimaryDown
        expr: ikeep_primary_up == 0 and on (instance) ikeep_tunnel_up
        for: 7m
        labels: { severity: critical }
        annotations:
          summary: "Only the standby runs on {{ $labels.instance }}. It makes no new IKE SA, and removes a gateway's tunnels after 15 minutes."

      - alert: IkeepUnguarded
        expr: ikeep_standbys == 0 and on (instance) ikeep_tunnel_up == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "No standby guards {{ $labels.instance }}, so a restart may cost traffic."

      - alert: IkeepStateNotSaved
        expr: ikeep_state_saved == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot save its state, so a restart negotiates every tunnel again."

      - alert: IkeepMisconfigured
        expr: ikeep_config_ok == 0 or ikeep_ports_failed > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "On {{ $labels.instance }} a file was refused or a port is taken. `ikeep status` says which."

      - alert: IkeepRestartLoop
        expr: increase(ikeep_resumes_total[30m]) > 5
        labels: { severity: warning }
        annotations:
          summary: "ikeep on {{ $labels.instance }} keeps restarting."

      - alert: IkeepCertificateExpires
        expr: ikeep_certificate_days_left{of!="crl"} <= 14
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.of }} certificate of {{ $labels.name }} on {{ $labels.instance }} has {{ $value }} days left."

      - alert: IkeepRevocationListOverdue
        expr: ikeep_certificate_days_left{of="crl"} == 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The revocation list of {{ $labels.name }} on {{ $labels.instance }} is overdue, so later revocations are not known."
