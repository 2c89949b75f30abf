# Trains at three learning rates. All three share one calibration, one quantization and one data set.
name: sweep
extends: qad.yaml
vars: {steps: 6}
sweep:
  steps.train.with.scale_learning_rate: [0.0001, 0.0002, 0.0004]
