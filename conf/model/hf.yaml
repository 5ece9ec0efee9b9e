# @package _global_
# A Hugging Face model: model.path is a hub id or a folder.
model:
  kind: hf
  pretrained: true
optim:
  lr: 5e-5
