# @package _global_
# A Llama that learns within a minute on a laptop.
defaults:
  - override /optim: muon

model:
  tokenizer: demo
  config:
    model_type: llama
    vocab_size: 32000 # LLaMA's, as in Falcon shards; a tokenizer's replaces it
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 2
    max_position_embeddings: 2048
    initializer_range: 0.04
    tie_word_embeddings: true
optim:
  lr: 1e-2
  schedule: wsd
  final_lr_ratio: 0.0
  momentum: 0.85 # short runs gain from a short memory
