# sidecar: a daemon in each engine's pod. node: one on each node, which its engines share.
mode: sidecar

image:
  # Required. Build deploy/Dockerfile, and push it to a registry of yours.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# Sizes are read as kvcache reads them: 64G, 64Gi and 64 GiB are powers of two, and 64GB is not.
dram: 16GiB
# The HBM tier's size on each GPU. The daemon needs the engine's GPUs: see docs/guides/deploy.md.
hbm: ""
# Added to the memory limit that is derived from the tiers, such as to resize the pool later.
extraMemory: ""
# Lossless compression in the disk and remote tiers: auto, on or off.
compression: auto
# Lets the daemon put its pool on the GPUs' NUMA nodes. This grants it CAP_SYS_NICE, which Pod
# Security allows only at the level privileged.
numa: false

disk:
  # The disk tier's size. Leave it empty for no disk tier.
  size: ""
  # The size of your models' smallest block. It decides the memory allowed for the tier's index.
  blockSize: 256KiB
  # Any volume source. By default an emptyDir for a sidecar, and node.diskPath on a node.
  volume: {}

remote:
  # Such as valkey://valkey:6379 or s3://bucket/prefix. Empty for no remote tier.
  url: ""
  # A Secret that holds KVCACHE_REMOTE_PASSWORD, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  secret: ""
  # Instead of a URL, a volume that all daemons share. It is usually a ReadWriteMany claim:
  # {persistentVolumeClaim: {claimName: NAME}}. User or group 65532 must be able to write to it.
  volume: {}
  # How much of that volume all daemons together may use.
  size: ""

http:
  # Use "[::]" where pods have only IPv6.
  address: 0.0.0.0
  port: 9400
  # A Secret with the key `token`. Without one, other pods can read only health.
  tokenSecret: ""

daemon:
  # More flags of `kvcache serve`, such as --log-format=json.
  args: []
  env: []
  # The memory request and limit are derived.
  resources:
    requests:
      cpu: 500m

node:
  socketPath: /run/kvcache
  diskPath: /var/cache/kvcache
  # Merged into the spec of the daemon's pod: nodeSelector, tolerations, imagePullSecrets and so on.
  pod: {}

engine:
  # vllm or sglang. For sglang, set the image too.
  kind: vllm
  # Required for a sidecar. In node mode, leave it empty to run your own engines.
  model: ""
  # A stock image: the connector is copied in as the pod starts.
  image: vllm/vllm-openai:v0.36.0
  replicas: 1
  # How many pods each replica of vLLM spans. Each gets all of `resources`, and has a daemon beside it.
  hosts: 1
  port: 8000
  # More flags of `vllm serve` or `sglang serve`.
  args: []
  env: []
  # The connector's settings, except for its socket.
  connector: {}
  # Such as {limits: {nvidia.com/gpu: 1}} or {limits: {amd.com/gpu: 1}}.
  resources: {}
  # /dev/shm, for the engine's own ranks. The pool is not in it. Empty for the runtime's 64 MiB, which
  # is too little once the engine has workers in processes of their own.
  shm: 8GiB
  # Any volume source, for $HOME and so for downloaded models. By default an emptyDir.
  home: {}
  volumes: []
  volumeMounts: []
  # Merged into the container's and the pod's spec.
  securityContext: {}
  pod: {}
