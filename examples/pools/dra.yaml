# Any NVIDIA GPU with at least 40Gi, by Dynamic Resource Allocation. It needs Kubernetes 1.34 and
# NVIDIA's DRA driver, and has not been tried with that driver.
apiVersion: omnistage.dev/v1alpha1
kind: AcceleratorPool
metadata:
  name: large-gpus
spec:
  deviceClassName: gpu.nvidia.com
  deviceSelectors:
    - cel:
        expression: device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('40Gi')) >= 0
  deviceMemory: 40Gi
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  images:
    default: registry.example.com/omnistage-runtime:0.2.0-cuda
