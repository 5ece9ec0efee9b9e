# @package _global_
# The layers of Llama 3.2 1B with SmolLM2's tokenizer, which needs no licence agreement.
defaults:
  - override /optim: muon

model:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  config:
    model_type: llama
    vocab_size: 49152
    hidden_size: 2048
    intermediate_size: 8192
    num_hidden_layers: 16
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 8192
    rope_parameters: {rope_type: default, rope_theta: 500000.0}
    rms_norm_eps: 1e-5
    tie_word_embeddings: true
optim:
  lr: 1e-3
  schedule: wsd
  final_lr_ratio: 0.0
