# @package _global_
# Its recurrent layers train one node at a time, with no sharing of prefixes.
commit_every: 5
model:
  name: Qwen/Qwen3.5-9B
  lora_rank: 32
  template_args:
    enable_thinking: false
update:
  lr: 3e-5
