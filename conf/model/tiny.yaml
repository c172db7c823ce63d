# @package _global_
# A 3-layer transformer, initialized and warm-started at the start of the run. It never reads instructions, so it gets none.
model:
  shape:
    model_type: qwen3
    hidden_size: 96
    intermediate_size: 192
    num_hidden_layers: 3
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 24
    tie_word_embeddings: true
    initializer_range: 0.08  # at the usual 0.02, learning to copy a word takes several times as long
warm_start:
  trees: 1200
  steps: 600
  batch: 16
  lr: 3e-3
rollout:
  instructions: ""
  concurrency: 512
sampler:
  batch: 512
  cache_tokens: 131072
update:
  lr: 4e-4
  compile: false  # it would take longer than the run
