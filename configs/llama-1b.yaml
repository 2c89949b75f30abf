# A full-size job for one card that has bfloat16 and 24 GB or more.
# The model is gated on the hub, so set HF_TOKEN in your environment.
name: llama-1b
extends: qad.yaml
vars:
  model: meta-llama/Llama-3.2-1B-Instruct
  data:
    - {source: "hf://datasets/HuggingFaceTB/smoltalk/data/all/train-*", weight: 2}
    - {source: "hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT", weight: 1}
  samples: 4096
  tokens: 2048
  train_samples: 8192   # the original model's log-probabilities for these take 8 GiB on disk
  steps: 500
secrets: [HF_TOKEN]
resources: {cpu_fallback: false, cpus: 8, memory: 48G, time: 4h}
steps:
  rtn: null
  eval_rtn: null
  calibrate:
    with: {layer_groups: auto}
  quantize:
    with: {embedding_bits: 8, for_uzu: true}
    resources: &whole {cpus: 8}
  dataset:
    with: {batch_size: 8}
    resources: *whole
  train:
    with:
      refit_samples: 256
      validations: 4
      batch_size: 16
      microbatch_size: auto
      learning_rate: 0.001
      zero_point_learning_rate: 0.001
    resources: {grace: 5m}
