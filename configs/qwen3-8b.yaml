# A full-size job for one card of 80 GB.
name: qwen3-8b
extends: llama-1b.yaml
vars:
  model: Qwen/Qwen3-8B
secrets: []
resources: {memory: 128G, time: 12h}
steps:
  calibrate:
    # Leave out the Hessian factors on the MLPs' wide outputs, which alone would take 40 GiB.
    with: {widest_output: 8192}
    shards: 4
    resources: {grace: 5m}
  train:
    # Train only the scales and norms. Training the weights too takes 14 bytes for each weight,
    # which needs several cards and --parallel fsdp.
    with: {learning_rate: 0, zero_point_learning_rate: 0}
