# @package _global_
# The shape of SmolLM2-135M, from scratch.
defaults:
  - override /optim: muon

model:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  config:
    model_type: llama
    vocab_size: 49152
    hidden_size: 576
    intermediate_size: 1536
    num_hidden_layers: 30
    num_attention_heads: 9
    num_key_value_heads: 3
    max_position_embeddings: 8192
    rope_parameters: {rope_type: default, rope_theta: 100000.0}
    rms_norm_eps: 1e-5
    initializer_range: 0.04
    tie_word_embeddings: true
optim:
  lr: 3e-3
  schedule: wsd
  final_lr_ratio: 0.0
