# docs/kubernetes.md explains these.

# Required: an image built from the project's Dockerfile, with its tag.
image: ""
imagePullSecrets: []

# Required: a name on the Hugging Face hub, or a folder in a volume.
model: ""

# Required: the Secret whose key `api-key` clients must send. To run with no key, set allowAnyClient.
apiKeySecret: ""
allowAnyClient: false

# How many seconds open requests may continue in a pod that is told to stop.
shutdownTimeout: 120

server:
  replicas: 2
  # The keys of docs/settings.md.
  settings: {}
  # More flags for `kvrelay serve`.
  args: []
  env: []
  resources:
    limits:
      nvidia.com/gpu: 1
  # The longest time, in seconds, for downloading and loading the model.
  startTimeout: 1800
  # The size of /dev/shm, through which the ranks of one server talk.
  sharedMemory: 2Gi
  # A PersistentVolumeClaim that keeps downloads and compiled kernels. Without one, each pod starts afresh.
  homeClaim: ""
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}

pool:
  # mooncake joins the servers of all nodes. folder joins those of each node. none has no pool.
  store: mooncake
  mooncake:
    # The memory that each server lends.
    segmentSize: 8GiB
  folder:
    # Each release gets a folder in this one, on each node. /dev/shm is the node's memory.
    hostPath: /dev/shm/kvrelay
    maxSize: 16GiB

master:
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  # Lets the scrapers read the pool's size. That port can also remove pages.
  openMetrics: false
  nodeSelector: {}
  tolerations: []

router:
  replicas: 1
  # More flags for `kvrelay router`.
  args: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
  service:
    type: ClusterIP
    port: 8000
  nodeSelector: {}
  tolerations: []

networkPolicy:
  enabled: true
  # Who may reach the servers' HTTP ports besides the router, as the `from` of a NetworkPolicy.
  scrapers: []

# For the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
