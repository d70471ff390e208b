kind: Profile
version: 1
model: flux
load:
  type: image
  fields:
    size: 1024x1024
    num_inference_steps: 4
pool: h200
hardware: NVIDIA H200
cores: 16
processMemoryBytes: 1283203072
overheadSeconds: 0.0498
route: [encode, denoise, decode]
stages:
  encode:
    subject:
      engine: benchmarks.diffusion:RandomEncoder
      model: random/weights
    devices: 1
    maxConcurrency: 1
    loadSeconds: 1.3
    memoryBytes: 694521856
    deviceMemoryBytes: 14773690368
    busyCores: 1.11
    levels:
      - concurrency: 1
        first: 1
        rest: 1
    beside:
      denoise:
        - concurrency: 1
          otherConcurrency: 1
          slowdown: 5.504
      decode:
        - concurrency: 1
          otherConcurrency: 1
          slowdown: 2.01
    traces:
      - seconds: [0.0369, 0.0003]
        given: [0.5, 1.0]
  denoise:
    subject:
      engine: benchmarks.diffusion:RandomDenoiser
      model: random/weights
    devices: 1
    maxConcurrency: 1
    loadSeconds: 3.4
    memoryBytes: 109113344
    deviceMemoryBytes: 35704283904
    busyCores: 1.01
    levels:
      - concurrency: 1
        first: 1
        rest: 1
    beside:
      encode:
        - concurrency: 1
          otherConcurrency: 1
          slowdown: 1.185
      decode:
        - concurrency: 1
          otherConcurrency: 1
          slowdown: 1.478
    traces:
      - seconds: [0.526, 0.0005]
        given: [0.5, 1.0]
        needs:
          encode: [0.5, 1.0]
  decode:
    subject:
      engine: benchmarks.diffusion:RandomDecoder
      model: random/weights
    devices: 1
    maxConcurrency: 1
    loadSeconds: 0.2
    memoryBytes: 15781888
    deviceMemoryBytes: 1176508416
    busyCores: 1.0
    levels:
      - concurrency: 1
        first: 1
        rest: 1
    beside:
      encode:
        - concurrency: 1
          otherConcurrency: 1
          slowdown: 1.585
      denoise:
        - concurrency: 1
          otherConcurrency: 1
          slowdown: 2.902
    traces:
      - seconds: [0.0432, 0.0006]
        given: [0.5, 1.0]
        needs:
          denoise: [0.5, 1.0]
