# Wan 2.2 I2V-A14B, which animates the `input_reference` of a job under /v1/videos.
# Requests default to the image's shape at the area of 1280x720, 81 frames and 40 steps.
apiVersion: omnistage.dev/v1alpha1
kind: OmniModel
metadata:
  name: wan-image-to-video
spec:
  model: Wan-AI/Wan2.2-I2V-A14B-Diffusers
  cache:
    weights: {claimName: wan-image-to-video-weights}
  timeouts:
    requestSeconds: 7200                   # a video takes many minutes, and may wait behind others
    holdSeconds: 1800
    drainSeconds: 2400
  stages:
    - name: encode
      engine: diffusers-encoder
      pools: [l4]
      deviceMemory: 20Gi
      resources:
        requests: {cpu: 2, memory: 8Gi, ephemeral-storage: 4Gi}
      options:
        max_pixels: 921600                 # 1280x720
        max_frames: 81
    - name: denoise
      engine: diffusers-denoiser
      pools: [h100]
      deviceMemory: 76Gi
      resources:
        requests: {cpu: 4, memory: 16Gi, ephemeral-storage: 4Gi}
      autoscaling: {minReplicas: 1, maxReplicas: 4}
    - name: decode
      engine: diffusers-decoder
      pools: [l4]
      deviceMemory: 20Gi
      resources:
        requests: {cpu: 2, memory: 12Gi, ephemeral-storage: 4Gi}
      options:
        tiling: true
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: wan-image-to-video-weights
spec:
  # Replicas on several nodes share it. If your default StorageClass cannot do that, add a
  # storageClassName that can, such as Filestore's, EFS's or Azure Files'.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 160Gi}
