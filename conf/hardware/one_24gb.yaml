# @package _global_
# For LoRA on up to 4B weights. 4B is 8 GB in the trainer, and as much again in vLLM, which sleeps during updates.
sampler:
  kind: vllm
  memory_share: 0.52
  sleeps: true
