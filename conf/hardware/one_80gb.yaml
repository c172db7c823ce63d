# @package _global_
# For all weights of a 4B model, or LoRA on 9B. The former holds 48 GB between updates, and 64 GB during one.
sampler:
  kind: vllm
  memory_share: 0.33
  sleeps: true
