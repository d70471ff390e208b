# FLUX.2-klein 4B, which generates, and edits by instruction with up to ten input images.
# Requests default to the makers' settings: 1024x1024 and 4 steps.
apiVersion: omnistage.dev/v1alpha1
kind: OmniModel
metadata:
  name: flux2-klein
spec:
  model: black-forest-labs/FLUX.2-klein-4B
  cache:
    weights: {claimName: flux2-klein-weights}
  stages:
    - name: encode
      engine: diffusers-encoder
      pools: [l4]
      deviceMemory: 14Gi
      resources:
        requests: {cpu: 2, memory: 8Gi, ephemeral-storage: 4Gi}
    - name: denoise
      engine: diffusers-denoiser
      pools: [h100]
      deviceMemory: 16Gi
      resources:
        requests: {cpu: 4, memory: 16Gi, ephemeral-storage: 4Gi}
      autoscaling: {minReplicas: 1, maxReplicas: 4}
    - name: decode
      engine: diffusers-decoder
      colocateWith: encode
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: flux2-klein-weights
spec:
  # Replicas on several nodes share it. If your default StorageClass cannot do that, add a
  # storageClassName that can, such as Filestore's, EFS's or Azure Files'.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 30Gi}
