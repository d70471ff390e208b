# Qwen-Image-Edit, which edits or combines images by instruction under /v1/images/edits.
# Requests default to the makers' settings: 40 steps and a true_cfg_scale of 4.
apiVersion: omnistage.dev/v1alpha1
kind: OmniModel
metadata:
  name: qwen-image-edit
spec:
  model: Qwen/Qwen-Image-Edit-2511
  cache:
    weights: {claimName: qwen-image-edit-weights}
  timeouts:
    requestSeconds: 900                    # each input image lengthens every step
  stages:
    - name: encode
      engine: diffusers-encoder
      pools: [l4]
      deviceMemory: 20Gi
      resources:
        requests: {cpu: 2, memory: 8Gi, ephemeral-storage: 4Gi}
    - name: denoise
      engine: diffusers-denoiser
      pools: [h100]
      deviceMemory: 56Gi
      resources:
        requests: {cpu: 4, memory: 16Gi, ephemeral-storage: 4Gi}
      autoscaling: {minReplicas: 1, maxReplicas: 4}
    - name: decode
      engine: diffusers-decoder
      colocateWith: encode
      options:
        tiling: true                       # the text encoder uses most of this GPU's memory
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: qwen-image-edit-weights
spec:
  # Replicas on several nodes share it. If your default StorageClass cannot do that, add a
  # storageClassName that can, such as Filestore's, EFS's or Azure Files'.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 80Gi}
