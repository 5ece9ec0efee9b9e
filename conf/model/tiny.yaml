# @package _global_
# A Llama that learns within a minute on a laptop.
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
    tie_word_embeddings: true
optim:
  lr: 3e-3
