# FLUX.1 Kontext, which edits an image by instruction under /v1/images/edits, and also generates.
# Requests default to the makers' settings: 28 steps and a guidance_scale of 2.5.
apiVersion: omnistage.dev/v1alpha1
kind: OmniModel
metadata:
  name: flux-kontext
spec:
  model: black-forest-labs/FLUX.1-Kontext-dev
  hub:
    tokenSecret: hugging-face    # a Secret of yours, with the key `token`
  cache:
    weights: {claimName: flux-kontext-weights}
  stages:
    - name: encode
      engine: diffusers-encoder
      pools: [l4]
      deviceMemory: 16Gi
      resources:
        requests: {cpu: 2, memory: 8Gi, ephemeral-storage: 4Gi}
    - name: denoise
      engine: diffusers-denoiser
      pools: [h100]
      deviceMemory: 32Gi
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
  name: flux-kontext-weights
spec:
  # Replicas on several nodes share it. If your default StorageClass cannot do that, add a
  # storageClassName that can, such as Filestore's, EFS's or Azure Files'.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
