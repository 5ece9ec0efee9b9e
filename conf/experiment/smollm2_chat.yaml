# @package _global_
# Fine-tunes SmolLM2-135M-Instruct on your conversations. Add data.path=...
defaults:
  - override /model: hf
  - override /data: chat

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  seq_len: 2048
optim:
  lr: 1e-4
trainer:
  epochs: 3
  global_batch: 4  # a row holds several conversations, and a small file should still give many steps
