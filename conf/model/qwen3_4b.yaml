# @package _global_
# RAO's model, with all its weights trained. It has no thinking mode.
commit_every: 10
model:
  name: Qwen/Qwen3-4B-Instruct-2507
  lora_rank: 0
  template_args:
    enable_thinking: false
update:
  lr: 3e-6
