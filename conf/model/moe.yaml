# @package _global_
# A small Mixtral: eight experts, of which each token uses two.
defaults:
  - override /optim: muon

model:
  tokenizer: demo
  config:
    model_type: mixtral
    vocab_size: 32000
    hidden_size: 256
    intermediate_size: 512
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 2
    num_local_experts: 8
    num_experts_per_tok: 2
    router_aux_loss_coef: 0.01
    max_position_embeddings: 4096
    rope_parameters: {rope_type: default, rope_theta: 10000.0}
    initializer_range: 0.04
    tie_word_embeddings: true
optim:
  lr: 1e-2
  schedule: wsd
  final_lr_ratio: 0.0
  momentum: 0.85 # short runs gain from a short memory
