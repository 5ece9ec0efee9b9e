# wandb sweep examples/wandb_sweep.yaml, and then the `wandb agent` command that it prints.
program: train.py
method: bayes
metric:
  name: val/loss
  goal: minimize
parameters:
  optim.lr:
    distribution: log_uniform_values
    min: 0.001
    max: 0.03
  optim.schedule:
    values: [wsd, cosine]
command:
  - ${env}
  - python
  - ${program}
  - +experiment=tiny
  - ${args}
