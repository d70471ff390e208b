# Transcription and live captions in 25 European languages, with NVIDIA's Parakeet v3 on one GPU.
# Without a GPU, `omnistage run --cpu` serves it too.
apiVersion: omnistage.dev/v1alpha1
kind: OmniModel
metadata:
  name: parakeet
spec:
  stages:
    - name: listen
      engine: transformers-asr
      model: nvidia/parakeet-tdt-0.6b-v3
      pools: [l4]
      deviceMemory: 8Gi
      resources:
        # The weights are 2.5 GB, on the disk and in memory while they load.
        requests: {cpu: 4, memory: 8Gi, ephemeral-storage: 4Gi}
