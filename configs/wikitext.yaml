# The job behind the quality figures in docs/figures.md.
# On the command line, set vars.corpus to a folder with WikiText-2's wiki.valid.raw and wiki.test.raw.
name: wikitext
extends: qad.yaml
vars:
  corpus: ???
  data: ${vars.corpus}/wiki.valid.raw
  eval_data: ${vars.corpus}/wiki.test.raw
  samples: 128
  tokens: 256
  train_samples: 1042   # all of the validation text
  steps: 128
steps:
  rtn:
    with: {hadamard: false}   # round-to-nearest does better without the rotation
  quantize:
    resources: &whole {cpus: null}
  dataset:
    with: {batch_size: 16, mix_in: 0}   # English alone
    resources: *whole
  # The protocol limits the text for YAQA, but not for QAD, whose rounding gains from less noisy factors.
  recalibrate:
    lane: yaqa.calibrate
    with: {model: "${output:import}", data: "${vars.data}", samples: 512, tokens: "${vars.tokens}"}
  train:
    with:
      sketch: ${output:recalibrate}
      candidates: 64
      hidden_weight: 3
      scale_learning_rate: 0.0003
      norm_learning_rate: 0.0003
      validation_samples: 16
      validations: 4
