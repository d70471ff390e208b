apiVersion: omnistage.dev/v1alpha1
kind: OmniModel
metadata:
  name: qwen3-omni
spec:
  stages:
  - name: thinker
    engine: qwen-omni-thinker
    options:
      random_weights: true
  - name: talker
    engine: qwen-omni-talker
    options:
      random_weights: true
      max_frames: 125
  - name: code2wav
    engine: qwen-omni-code2wav
    options:
      random_weights: true
  model: random/weights
