# @package _global_
# 21B tokens, about 20 per parameter. Add data.path=...
defaults:
  - override /model: 1b
  - override /data: text
  - override /distributed: sharded

data:
  seq_len: 4096
trainer:
  steps: 20000
  global_batch: 256
  eval_every: 1000
  eval_tokens: 8e6
