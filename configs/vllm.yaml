# As gguf.yaml, for vLLM and transformers. `export` leaves model/, in the format of compressed-tensors.
name: vllm
extends: gguf.yaml
vars:
  type: null
  bits: 4   # 2 to 6, or 8; vLLM's quick kernels are for 4 and 8
steps:
  quantize:
    with: {target: compressed-tensors, bits: "${vars.bits}"}
