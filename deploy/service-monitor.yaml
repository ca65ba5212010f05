# Makes the Prometheus Operator scrape tailgauge's collectors. Apply it in their namespace.
#
# It fits a release of the Helm chart that is named "tailgauge", in the namespace "tailgauge". The chart can also
# create it for you, with serviceMonitor.enabled. For any other install, change the names below.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: tailgauge-collector
  # Your Prometheus must select these labels. kube-prometheus-stack selects the name of its own release.
  labels: {release: kube-prometheus-stack}
spec:
  # This names the job "tailgauge", as prometheus-rules.yaml expects.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: tailgauge
      app.kubernetes.io/instance: tailgauge
      app.kubernetes.io/component: collector
  endpoints:
    # Without TLS, the port and the scheme are both "http", and there is no tlsConfig.
    - port: https
      scheme: https
      path: /metrics
      authorization:
        credentials: {name: tailgauge-tokens, key: read}
      tlsConfig:
        # Prometheus connects to each pod's address, and the certificate names only the Service.
        serverName: tailgauge-collector.tailgauge.svc
        ca:
          secret: {name: tailgauge-tls, key: ca.crt}
