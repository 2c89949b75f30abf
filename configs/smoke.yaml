# The cheapest test of a cluster or a Modal account: one step gets a GPU, and a second step reads its output.
#   launch run configs/smoke.yaml --on SITE --gpu t4
name: smoke
resources: {time: 5m}
steps:
  card:
    command: [sh, -c, 'nvidia-smi -L > "${output}/cards"']
  show:
    command: [cat, "${output:card}/cards"]
    resources: {gpu: none}
