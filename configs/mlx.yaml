# As gguf.yaml, for MLX. `export` leaves model/, which mlx-lm loads.
name: mlx
extends: gguf.yaml
vars:
  type: null
  bits: 4   # 2 to 6, or 8
steps:
  quantize:
    with: {target: mlx, bits: "${vars.bits}", group_size: 64}   # the group size of mlx-lm's own models
