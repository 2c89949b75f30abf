# From a Hugging Face model to a GGUF file for llama.cpp: YAQA rounds onto the type's own grid, and `export` leaves
# model.gguf with its card. More samples and tokens give a better model: see yaqa.yaml, whose vars this takes.
name: gguf
extends: yaqa.yaml
vars:
  type: iq4_nl   # or q4_0, q4_1, q5_0, q5_1, q8_0, or q2_k to q6_k
steps:
  rtn: null
  eval_rtn: null
  quantize:
    # With no rotation to even out a group's weights, trying more grids than the default 16 is worth its time.
    with: {target: gguf, type: "${vars.type}", candidates: 64}
    resources: {cpus: null}
  export:
    lane: export
    with: {model: "${output:quantize}", evaluation: "${output:eval_yaqa}"}
    resources: {gpu: none}
