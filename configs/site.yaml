# This is not a job. It is an example of a site file, which describes your clusters and their prices.
# Copy it to launch-site.yaml, and put in your own names and prices.
prices: {t4: 0.59, l4: 0.80, l40s: 1.95, a100: 2.10, h100: 3.95}   # for one card for an hour
sites:
  cluster:   # choose it with: launch run SPEC --on cluster
    backend: slurm
    partition: gpu
    account: my-lab
  box:
    backend: ssh
    host: me@gpu-box
  modal:
    volume: launch
