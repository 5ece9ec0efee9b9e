# @package _global_
# About a minute on two cores, with nothing to download.
defaults:
  - override /model: tiny
  - override /data: demo

trainer:
  steps: 500
  global_batch: 16
  eval_every: 100
