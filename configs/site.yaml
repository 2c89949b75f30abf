# An example of a site file, which is not a job. Copy it to launch-site.yaml, and put in your own names and prices.
prices: {t4: 0.59, l4: 0.80, l40s: 1.95, a100: 2.10, h100: 3.95}   # for one card for an hour
sites:
  cluster:   # launch run SPEC --on cluster
    backend: slurm
    partition: gpu
    account: my-lab
  modal:
    volume: launch
