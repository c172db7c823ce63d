# @package _global_
defaults:
  - qwen3_4b
commit_every: 5
model:
  lora_rank: 32
update:
  lr: 3e-5
