# @package _global_
# python train.py -m +experiment=optuna run_dir=outputs/search      Needs the `optuna` extra.
defaults:
  - override /model: tiny
  - override /data: demo
  - override /hydra/sweeper: optuna

trainer:
  steps: 100
  global_batch: 16

hydra:
  sweeper:
    direction: minimize
    n_trials: 12
    n_jobs: 1
    sampler:
      seed: 0  # a repeated command then proposes the same trials, and finds the finished ones
      n_startup_trials: 4
    params:
      optim.lr: tag(log, interval(1e-4, 3e-2))
      optim.weight_decay: choice(0.0, 0.1)
