# Three training runs that share one calibration, one quantization and one data set.
name: sweep
extends: qad.yaml
sweep:
  steps.train.with.scale_learning_rate: [0.00015, 0.0003, 0.0006]
