kind: Profile
version: 1
model: flux
load:
  type: image
  fields:
    size: 1024x1024
    num_inference_steps: 28
pool: h200
hardware: NVIDIA H200
cores: 16
processMemoryBytes: 1295974400
overheadSeconds: 0.0623
route: [encode, denoise, decode]
stages:
  encode:
    subject:
      engine: benchmarks.diffusion:RandomEncoder
      model: random/weights
    devices: 1
    maxConcurrency: 1
    loadSeconds: 1.3
    memoryBytes: 699858944
    deviceMemoryBytes: 14773690368
    busyCores: 1.1
    levels:
      - concurrency: 1
        first: 1
        rest: 1
    beside:
      denoise:
        - concurrency: 1
          otherConcurrency: 1
          slowdown: 5.669
      decode:
        - concurrency: 1
          otherConcurrency: 1
          slowdown: 2.269
    traces:
      - seconds: [0.0376, 0.0004]
        given: [0.5, 1.0]
  denoise:
    subject:
      engine: benchmarks.diffusion:RandomDenoiser
      model: random/weights
    devices: 1
    maxConcurrency: 1
    loadSeconds: 3.4
    memoryBytes: 109129728
    deviceMemoryBytes: 35704283904
    busyCores: 1.0
    levels:
      - concurrency: 1
        first: 1
        rest: 1
    beside:
      encode:
        - concurrency: 1
          otherConcurrency: 1
          slowdown: 1.139
      decode:
        - concurrency: 1
          otherConcurrency: 1
          slowdown: 1.349
    traces:
      - seconds: [3.6545, 0.0006]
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
    memoryBytes: 18374656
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
          slowdown: 1.543
      denoise:
        - concurrency: 1
          otherConcurrency: 1
          slowdown: 3.372
    traces:
      - seconds: [0.0433, 0.0006]
        given: [0.5, 1.0]
        needs:
          denoise: [0.5, 1.0]
