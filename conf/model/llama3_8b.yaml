# @package _global_
# The shape of Llama-3-8B, from scratch. Its tokenizer is gated; data.tokenizer can name another.
defaults:
  - override /optim: muon

model:
  tokenizer: meta-llama/Meta-Llama-3-8B
  config:
    model_type: llama
    vocab_size: 128256
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 8192
    rope_parameters: {rope_type: default, rope_theta: 500000.0}
    rms_norm_eps: 1e-5
    tie_word_embeddings: false
optim:
  lr: 5e-4
  schedule: wsd
  final_lr_ratio: 0.0
