# @package _global_
# Continued pretraining of SmolLM2-135M on your text. Add data.path=...
defaults:
  - override /model: hf
  - override /data: text

model:
  path: HuggingFaceTB/SmolLM2-135M
data:
  seq_len: 1024
optim:
  lr: 2e-4
trainer:
  steps: 1000
  global_batch: 32
