# Wan 2.2 text to video, served as jobs under /v1/videos. TI2V-5B also takes a first frame.
# Requests default to Wan's own negative prompt, and to the settings of the checkpoint:
#   Wan2.2-TI2V-5B     1280x704, 121 frames at 24 a second, 50 steps, guidance 5
#   Wan2.2-T2V-A14B    1280x720, 81 frames at 16 a second, 40 steps, guidance 4 and then 3
# Each of its pools needs an image for its hardware (docs/install.md).
apiVersion: omnistage.dev/v1alpha1
kind: OmniModel
metadata:
  name: wan
spec:
  model: Wan-AI/Wan2.2-TI2V-5B-Diffusers
  cache:
    weights: {claimName: wan-weights}
  timeouts:
    requestSeconds: 3600                   # a video takes minutes, and may wait behind others
    holdSeconds: 1800
    drainSeconds: 1200
  readinessRequest:
    path: /v1/videos
    body: {prompt: a red square, size: 256x256, num_frames: 5, num_inference_steps: 2}
  stages:
    - name: encode
      engine: diffusers-encoder
      pools: [l4]
      deviceMemory: 16Gi
      resources:
        requests: {cpu: 2, memory: 8Gi, ephemeral-storage: 4Gi}
      options:
        max_pixels: 921600                 # 1280x720
        max_frames: 121
    - name: denoise
      engine: diffusers-denoiser
      pools: [h100]
      deviceMemory: 32Gi
      resources:
        requests: {cpu: 4, memory: 16Gi, ephemeral-storage: 4Gi}
      autoscaling: {minReplicas: 0, maxReplicas: 4}
    - name: decode                         # decoding video is slow, so it gets its own GPUs
      engine: diffusers-decoder
      pools: [l4]
      deviceMemory: 20Gi
      resources:
        requests: {cpu: 2, memory: 12Gi, ephemeral-storage: 4Gi}
      autoscaling: {minReplicas: 0, maxReplicas: 4}
      options:
        tiling: true
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: wan-weights
spec:
  # Replicas on several nodes share it. If your default StorageClass cannot do that, add a
  # storageClassName that can, such as Filestore's, EFS's or Azure Files'.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
