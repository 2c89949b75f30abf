# A full-size job for one card of 80 GB.
name: qwen3-8b
extends: llama-1b.yaml
vars:
  model: Qwen/Qwen3-8B
secrets: []
resources: {memory: 128G, time: 12h}
steps:
  calibrate:
    # The output factors of the MLPs alone would take 40 GiB.
    with: {widest_output: 8192}
    shards: 4
    resources: {grace: 5m}
  train:
    # Scales and norms only. Training the weights takes 14 bytes for each, and so several cards with --parallel fsdp.
    with: {learning_rate: 0, zero_point_learning_rate: 0}
