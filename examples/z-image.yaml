# Z-Image-Turbo, with an 8 GB text encoder and a 12 GB denoiser.
# Requests default to the makers' settings: 1024x1024, 8 steps and no guidance.
apiVersion: omnistage.dev/v1alpha1
kind: OmniModel
metadata:
  name: z-image
spec:
  model: Tongyi-MAI/Z-Image-Turbo
  cache:
    weights: {claimName: z-image-weights}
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
      deviceMemory: 20Gi
      resources:
        requests: {cpu: 4, memory: 16Gi, ephemeral-storage: 4Gi}
      autoscaling: {minReplicas: 1, maxReplicas: 4}
      maxConcurrency: 4                    # up to four waiting requests of 512x512 share a batch
    - name: decode
      engine: diffusers-decoder
      colocateWith: encode
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: z-image-weights
spec:
  # Replicas on several nodes share it. If your default StorageClass cannot do that, add a
  # storageClassName that can, such as Filestore's, EFS's or Azure Files'.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
