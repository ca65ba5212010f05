# Built from deploy/Dockerfile, and pushed where the cluster can pull it.
image: tailgauge:0.1.0
imagePullSecrets: []

database:
  # Required: a Secret that holds postgresql://user:password@host:5432/name.
  secret: ""
  key: url

tokens:
  # A Secret with the keys ingest, read, admin and cookie, each of at least 32 random characters.
  # Without one the chart makes it, and keeps it through upgrades. Argo CD and `helm template` cannot keep it.
  secret: ""

tls:
  # A kubernetes.io/tls Secret for the collector and the dashboard. It must name RELEASE-collector.NAMESPACE.svc.
  # Without one the chart makes it, and keeps it through upgrades. Argo CD and `helm template` cannot keep it.
  secret: ""
  # The agents and the dashboard trust its ca.crt, instead of the public authorities.
  privateCa: true

# A service mesh or the cluster's network encrypts the traffic. The chart then makes no certificate.
encryptedElsewhere: false

# The config file, as in examples/tailgauge.toml. Set dashboard_url under [server], for alerts' links.
config: ""

collector:
  replicas: 2
  # For the config's secrets, such as [{secretRef: {name: pagerduty}}].
  envFrom: []
  serviceType: ClusterIP
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 2Gi}

dashboard:
  enabled: true
  # For the oidc_ keys of the config: a Secret with the key client-secret.
  oidcSecret: ""
  # A proxy's public names, if it rewrites the Host header.
  allowedHosts: []
  serviceType: ClusterIP
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 1Gi}

agent:
  enabled: true
  # Built from deploy/agent.Dockerfile.
  image: tailgauge-agent:0.1.0
  runtimeClassName: nvidia
  nodeSelector:
    nvidia.com/gpu.present: "true"
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # Monitoring MIG takes SYS_ADMIN.
  mig: false
  # Such as [--probe-memory], or [--sender-namespace=inference] to trust only that namespace's engines and taps.
  extraArgs: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}

# A vLLM that sends to its node's agent, with the plugin for token gaps. Render it to copy from, or run it.
vllm:
  enabled: false
  # vLLM 0.11 or later, with the OpenTelemetry packages that its tracing needs.
  image: ""
  deployment: chat
  model: ""
  replicas: 1
  extraArgs: []
  envFrom: []
  resources:
    limits: {nvidia.com/gpu: 1}
