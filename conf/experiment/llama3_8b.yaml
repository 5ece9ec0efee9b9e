# @package _global_
# Llama-3-8B from scratch on eight 80 GB GPUs: 168B tokens. Add data.path=...
defaults:
  - override /model: llama3_8b
  - override /data: text
  - override /distributed: sharded

data:
  seq_len: 8192
distributed:
  nproc: 8
  tp: 2
trainer:
  steps: 80000
  global_batch: 256
  eval_every: 1000
  eval_tokens: 8e6
checkpoint:
  every: 250
