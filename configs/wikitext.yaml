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
  steps: 64
steps:
  rtn:
    with: {hadamard: false}   # round-to-nearest does better without the rotation
  quantize:
    resources: &whole {cpus: null}
  dataset:
    with: {batch_size: 16, mix_in: 0}   # English alone
    resources: *whole
  train:
    with: {validation_samples: 16, validations: 4}
