# The main job: quantize a model as yaqa.yaml does, and then fit it to the original model's outputs, which is
# quantization-aware distillation (QAD). The sizes suit two CPU cores.
name: qad
extends: yaqa.yaml
vars:
  # 24 prompts, whose answers are used for calibration, and then 96 chats that only distillation sees.
  data: builtin:starter
  train_samples: 120   # sequences to distil on
  steps: 6   # optimizer updates
steps:
  dataset:
    lane: qad.dataset
    with:
      model: ${output:import}
      data: ${vars.data}
      samples: ${vars.train_samples}
      tokens: ${vars.tokens}
      batch_size: 24
      seed: 1   # so that the prompts get different answers from those used for calibration
    resources: {cpus: 1}
  train:
    lane: qad.train
    with:
      model: ${output:quantize}
      data: ${output:dataset}
      # Before training, each matrix is refitted: solved for against the original model, and rounded again.
      # These two follow the quantize step. With both set to null, there are only gradient updates.
      original: ${oc.select:steps.quantize.with.model,null}
      sketch: ${oc.select:steps.quantize.with.sketch,null}
      refit_samples: 64
      steps: ${vars.steps}
      validations: 1
      scale_learning_rate: 0.0002
      norm_learning_rate: 0.0002
      # In so few updates no weight would move to another integer. For hundreds of updates, set both to 0.001.
      learning_rate: 0
      zero_point_learning_rate: 0
    resources: {grace: 2m}   # time to write a checkpoint after SIGTERM
  eval_qad:
    lane: eval
    with: {model: "${output:train}", original: "${output:import}", data: "${vars.eval_data}"}
