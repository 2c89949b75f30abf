# Quantizes a model to int4 in two ways, and scores both: round-to-nearest (rtn), and YAQA, which is like GPTQ with a
# second Hessian factor. Settings that are left out default to the best ones found (docs/figures.md).
# The sizes suit two CPU cores. More samples and tokens give a better model: see wikitext.yaml and llama-1b.yaml.
name: yaqa
vars:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: builtin:prompts
  eval_data: builtin:heldout
  samples: 24   # calibration sequences
  tokens: 128   # tokens in each sequence
resources: {gpu: any, cpu_fallback: true}
steps:
  import:
    lane: model.import
    with: {model: "${vars.model}"}
    resources: {gpu: none}
  calibrate:
    lane: yaqa.calibrate
    with: {model: "${output:import}", data: "${vars.data}", samples: "${vars.samples}", tokens: "${vars.tokens}"}
  rtn:
    lane: quantize
    with: {model: "${output:import}", method: rtn}
    resources: &light {cpus: 1}   # one CPU each, so that without a GPU these steps run side by side
  quantize:
    lane: quantize
    with: {model: "${output:import}", method: yaqa, sketch: "${output:calibrate}"}
    resources: *light
  eval_rtn:
    lane: eval
    with:
      <<: &scoring {original: "${output:import}", data: "${vars.eval_data}", held_out_from: "${vars.data}"}
      model: ${output:rtn}
    resources: *light
  eval_yaqa:
    lane: eval
    with: {<<: *scoring, model: "${output:quantize}"}
    resources: *light
