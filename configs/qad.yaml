# The main job: YAQA, and then distillation from the original model. The sizes suit two CPU cores.
name: qad
extends: yaqa.yaml
vars:
  data: builtin:starter   # 24 prompts, whose answers calibrate, and then 96 chats that are new to training
  train_samples: 120   # sequences from the teacher
  steps: 6
steps:
  dataset:
    lane: qad.dataset
    with:
      model: ${output:import}
      data: ${vars.data}
      samples: ${vars.train_samples}
      tokens: ${vars.tokens}
      batch_size: 24
      seed: 1   # other answers than calibration had
    resources: {cpus: 1}
  train:
    lane: qad.train
    with:
      model: ${output:quantize}
      data: ${output:dataset}
      # Each matrix is first refitted to the model that was quantized. With both null, there are only gradient steps.
      original: ${oc.select:steps.quantize.with.model,null}
      sketch: ${oc.select:steps.quantize.with.sketch,null}
      refit_samples: 64
      steps: ${vars.steps}
      validations: 1
      scale_learning_rate: 0.0002
      norm_learning_rate: 0.0002
      # In so few steps no weight reaches another code. For hundreds of steps, set both to 0.001.
      learning_rate: 0
      zero_point_learning_rate: 0
    resources: {grace: 2m}   # to write a checkpoint when told to stop
  eval_qad:
    lane: eval
    with: {model: "${output:train}", original: "${output:import}", data: "${vars.eval_data}"}
