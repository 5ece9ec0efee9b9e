# @package _global_
# A small mixture of experts on the demo text. distributed.nproc=2 distributed.ep=2 spreads the experts.
defaults:
  - override /model: moe
  - override /data: demo

trainer:
  steps: 500
  global_batch: 16
