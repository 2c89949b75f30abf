# The cheapest run that uses a site's queue, card, files and edges: launch run configs/smoke.yaml --on SITE --gpu t4
name: smoke
resources: {time: 5m}
steps:
  card:
    command: [sh, -c, 'nvidia-smi -L > "$LAUNCH_OUTPUT/cards"']
  show:
    command: [cat, "${output:card}/cards"]
    resources: {gpu: none}
