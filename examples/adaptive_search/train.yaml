name: adaptive-search
vars: {learning_rate: 0.1}
steps:
  train:
    command: [python, train.py, "${vars.learning_rate}", "${output}"]
