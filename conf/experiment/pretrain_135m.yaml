# @package _global_
# 2.6B tokens, about 20 per parameter, for one GPU or several. Add data.path=...
defaults:
  - override /model: 135m
  - override /data: text
  - override /distributed: sharded

data:
  seq_len: 2048
trainer:
  steps: 10000
  global_batch: 128
  eval_every: 500
  eval_tokens: 4e6
