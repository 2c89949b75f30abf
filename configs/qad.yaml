# The main job: quantize a model as yaqa.yaml does, and then fit it to the original model's outputs, which is
# quantization-aware distillation (QAD). The sizes suit two CPU cores.
name: qad
extends: yaqa.yaml
vars:
  # 24 prompts, whose answers are used for calibration, and then 96 chats that only distillation sees.
  data: builtin:starter
  eval_data: builtin:heldout_long
  train_samples: 128   # sequences to distil on, of which a tenth are kept to validate on
  steps: 2   # optimizer updates; they gain nothing on so little data, so raise this together with train_samples
steps:
  dataset:
    lane: qad.dataset
    with:
      model: ${output:import}
      data: ${vars.data}
      samples: ${vars.train_samples}
      tokens: ${vars.tokens}
      mix_in: 0.2   # the original model's own text in other languages and in code, so that these do not get worse
      batch_size: 56   # all prompts at once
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
      refit_samples: ${vars.train_samples}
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
