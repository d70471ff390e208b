# vLLM-Omni runs FLUX as one stage, and has no deploy file for it, so there is none to import.
apiVersion: omnistage.dev/v1alpha1
kind: OmniModel
metadata:
  name: flux
spec:
  model: black-forest-labs/FLUX.1-dev
  servedModelNames: [black-forest-labs/FLUX.1-dev]
  hub:
    tokenSecret: hugging-face    # a Secret of yours, with the key `token`: the model is gated
  stages:
    - name: diffusion
      engine: vllm-omni
      pools: [h100]
