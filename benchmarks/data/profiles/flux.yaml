apiVersion: omnistage.dev/v1alpha1
kind: OmniModel
metadata:
  name: flux
spec:
  stages:
  - name: encode
    engine: benchmarks.diffusion:RandomEncoder
    maxConcurrency: 1
    takes:
    - text
    gives:
    - tensors
  - name: denoise
    engine: benchmarks.diffusion:RandomDenoiser
    maxConcurrency: 1
    takes:
    - tensors
    gives:
    - tensors
  - name: decode
    engine: benchmarks.diffusion:RandomDecoder
    maxConcurrency: 1
    takes:
    - tensors
    gives:
    - image
  model: random/weights
