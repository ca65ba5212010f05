# values.schema.json rejects any value that the chart does not know. values-gke.yaml has the values for GKE.
#
# Each of collector, dashboard, migration, agent and vllm also takes these, in Kubernetes' own formats:
#   nodeSelector, affinity, tolerations, priorityClassName, serviceAccountName, podLabels, podAnnotations,
#   extraEnv, envFrom, extraVolumes, extraVolumeMounts, podSecurityContext, securityContext and resources.
# A variable in extraEnv, or a key of securityContext or podAnnotations, replaces the chart's of the same name.
# The workloads that have a Service also take serviceAnnotations.

# The image of the collector and the dashboard. Build it from deploy/Dockerfile, and push it to your registry.
image: tailgauge:0.1.0
# For every pod, such as [{name: registry}].
imagePullSecrets: []

database:
  # Required: a Secret that holds postgresql://user:password@host:5432/name.
  secret: ""
  key: url

tokens:
  # A Secret with the keys ingest, read, admin and cookie, each of at least 32 random characters.
  # If this is empty, the chart generates the Secret and keeps it through upgrades.
  # Argo CD and `helm template` would generate a new one each time, so set this if you use them.
  secret: ""

tls:
  # A kubernetes.io/tls Secret for the collector and the dashboard. Its certificate must name
  # RELEASE-collector.NAMESPACE.svc.
  # If this is empty, the chart generates the Secret and keeps it through upgrades.
  # Argo CD and `helm template` would generate a new one each time, so set this if you use them.
  secret: ""
  # Whether the agents and the dashboard trust that Secret's ca.crt instead of the public authorities.
  privateCa: true

# Set this if a service mesh or the cluster's network encrypts the traffic. No certificate is then generated.
encryptedElsewhere: false

# The text of the config file, as in examples/tailgauge.toml.
# Set dashboard_url under [server] in it, so that alerts can link to the dashboard.
config: ""

collector:
  replicas: 2
  # The environment variables from which the config file reads secrets, such as [{secretRef: {name: pagerduty}}].
  envFrom: []
  serviceType: ClusterIP
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 2Gi}

dashboard:
  enabled: true
  # A Secret with the key client-secret. It is needed if the config file has the oidc_ keys.
  oidcSecret: ""
  # The public names of a proxy in front of the dashboard, if that proxy rewrites the Host header.
  allowedHosts: []
  serviceType: ClusterIP
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 1Gi}

# A ServiceMonitor, with which the Prometheus Operator scrapes each collector, using the read token.
serviceMonitor:
  enabled: false
  # The labels that your Prometheus selects, such as {release: kube-prometheus-stack}.
  labels: {}
  # Such as 15s. If this is empty, Prometheus's own interval applies.
  interval: ""

# A ConfigMap with the Grafana dashboard, for the sidecar of Grafana's chart to load.
grafanaDashboard:
  enabled: false
  # The namespace that the sidecar watches, if it is not this release's.
  namespace: ""
  # It always has the label grafana_dashboard: "1", unless you give that another value here.
  labels: {}
  # Such as {grafana_folder: Inference}.
  annotations: {}

# The job that updates the database's schema before each install and upgrade.
migration:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}

agent:
  # The agent is the only privileged pod. Turn it off if a [[prometheus]] source in the config is all that you want.
  enabled: true
  # Build it from deploy/agent.Dockerfile.
  image: tailgauge-agent:0.1.0
  # For the agent and vLLM. "auto" is nvidia if the cluster has that class or cannot be seen, and otherwise none.
  runtimeClassName: auto
  # By default the agent runs on every node with a label that marks NVIDIA GPUs. A nodeSelector or a required node
  # affinity replaces that. Either way, the agent leaves a node while the GPU Operator upgrades its driver.
  nodeSelector: {}
  # By default the agent tolerates every NoSchedule taint.
  tolerations: null
  # Whether Helm may list the cluster's nodes and runtime classes, to fit the agent to them.
  inspectCluster: true
  # Whether an agent that can read no GPU is not ready. Turn this off for nodes without GPUs.
  requireGpu: true
  # How many agents an upgrade replaces at a time. Agents that are not ready count against it.
  maxUnavailable: 25%
  # Set this to monitor MIG instances. It grants the agent SYS_ADMIN.
  mig: false
  # More flags for `tailgauge-agent run`, such as [--probe-memory].
  # [--sender-namespace=inference] makes it trust only the engines and taps in that namespace.
  extraArgs: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}

# An optional vLLM with the token gap plugin, which sends its spans to the agent on its node.
# Run it, or render it as an example to copy from. It runs on the agent's nodes, unless you place it yourself.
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
    # "auto" is the product of the tensor, pipeline, prefill context and data parallel sizes in extraArgs.
    limits: {nvidia.com/gpu: auto}
