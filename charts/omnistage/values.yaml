images:
  # Full image references, with registry and tag. Build both from the Dockerfiles in docker/.
  operator: omnistage-operator:0.2.0
  # The image of masters and replicas, unless a model, a pool or a stage sets another.
  runtime: omnistage-runtime:0.2.0
  # The runtime image built for CUDA. Every pool of NVIDIA GPUs below runs it, unless it names
  # another. nvidiaVllm is the same for the engines vllm and vllm-omni.
  nvidia: ""
  nvidiaVllm: ""
  pullPolicy: IfNotPresent

# With `auto`, Helm asks the cluster. Set true or false where it cannot, as with `helm template`.
# Leaves out every fixed user and group id, in the operator's pods and in those of models.
openshift: auto
# Has Volcano schedule the pods of Ascend pools, as MindCluster's device plugin requires.
volcano: auto
# Makes pools select nodes only by the labels that GKE Autopilot allows.
gkeAutopilot: auto

# Pull secrets for the operator's image. Set a model's pull secrets in its podTemplate.
imagePullSecrets: []

# The namespaces in which the operator manages models. It gets write permissions only in these and
# in its own, and they must already exist. An empty list means all namespaces.
namespaces: []

# Helm installs CRDs but never upgrades them, so a hook Job applies them before each upgrade. Set
# this to false if something else applies the CRDs.
upgradeCRDs: true

# Lets Kubernetes' built-in admin and edit roles change models, and its view role read them.
aggregateRoles: true

monitoring:
  # podMonitors and alerts need the Prometheus Operator. The dashboard is a ConfigMap that Grafana's
  # sidecar loads.
  podMonitors: false
  alerts: false
  dashboard: false
  # Labels for all monitoring objects, such as the one that your Prometheus selects them by.
  labels: {}

operator:
  # One replica is the leader, and any others are standbys. Models keep serving while no operator is
  # running.
  replicas: 1
  logLevel: INFO
  logFormat: text  # or json
  resources:
    requests: {cpu: 50m, memory: 192Mi, ephemeral-storage: 64Mi}
    limits: {memory: 1Gi}
  env: []
  podLabels: {}
  podAnnotations: {}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The AcceleratorPools to create, as a map from name to spec. Add your own, or skip one with
# `enabled: false`.
pools:
  # The chart replaces the nvidia.com/gpu.product label of these two with nodeSelectorTerms that also
  # find the card on GKE, EKS and AKS (files/cards.yaml). Set nodeSelectorTerms to choose your own.
  h100:
    enabled: true
    resourceName: nvidia.com/gpu
    deviceMemory: 80Gi
    nodeSelector:
      nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      - {key: sku, operator: Equal, value: gpu, effect: NoSchedule}  # the usual taint on AKS
  l4:
    enabled: true
    resourceName: nvidia.com/gpu
    deviceMemory: 22Gi  # the usable memory of a 24 GB card with ECC on
    nodeSelector:
      nvidia.com/gpu.product: NVIDIA-L4
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # L4s that are time-sliced among at most four pods.
  l4-shared:
    enabled: false
    resourceName: nvidia.com/gpu
    deviceSharing: TimeSlicing
    deviceMemory: 5.5Gi
    nodeSelectorTerms:
      - matchExpressions:
          - {key: cloud.google.com/gke-accelerator, operator: In, values: [nvidia-l4]}
          - {key: cloud.google.com/gke-gpu-sharing-strategy, operator: In, values: [time-sharing]}
          - {key: cloud.google.com/gke-max-shared-clients-per-gpu, operator: In, values: ["4", "3", "2"]}
      - matchExpressions:
          - {key: nvidia.com/gpu.product, operator: In, values: [NVIDIA-L4-SHARED]}
          - {key: nvidia.com/gpu.replicas, operator: In, values: ["4", "3", "2"]}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # H100s that are split into seven MIG instances, with the device plugin's strategy `single`.
  h100-mig:
    enabled: false
    resourceName: nvidia.com/gpu
    deviceSharing: MIG
    deviceMemory: 9.5Gi
    nodeSelectorTerms:
      - matchExpressions:
          - {key: cloud.google.com/gke-accelerator, operator: In, values: [nvidia-h100-80gb, nvidia-h100-mega-80gb]}
          - {key: cloud.google.com/gke-gpu-partition-size, operator: In, values: [1g.10gb]}
      - matchExpressions:
          - {key: nvidia.com/gpu.product, operator: In, values: [NVIDIA-H100-80GB-HBM3-MIG-1g.10gb, NVIDIA-H100-PCIe-MIG-1g.10gb]}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      - {key: sku, operator: Equal, value: gpu, effect: NoSchedule}
  # Ascend 910B nodes with the Ascend device plugin. The Ascend container runtime mounts the driver.
  ascend:
    enabled: true
    resourceName: huawei.com/Ascend910
    deviceMemory: 64Gi
    nodeSelector:
      accelerator: huawei-Ascend910
    tolerations:
      - {key: huawei.com/Ascend910, operator: Exists, effect: NoSchedule}
    podTemplate:
      spec:
        securityContext:
          supplementalGroups: [1000]  # HwHiAiUser, the group that may open /dev/davinci*
