# The main job: YAQA, and then distillation from the original model. The sizes suit two CPU cores.
name: qad
extends: yaqa.yaml
vars:
  train_samples: 64   # sequences from the teacher
  steps: 16
steps:
  dataset:
    lane: qad.dataset
    with:
      model: ${output:import}
      data: ${vars.data}
      samples: ${vars.train_samples}
      tokens: ${vars.tokens}
      batch_size: 64
    resources: {cpus: 1}
  train:
    lane: qad.train
    with: {model: "${output:quantize}", data: "${output:dataset}", steps: "${vars.steps}"}
    resources: {grace: 2m}   # to write a checkpoint when told to stop
  eval_qad:
    lane: eval
    with: {model: "${output:train}", original: "${output:import}", data: "${vars.eval_data}"}
