# @package _global_
# A pretrained model that a laptop's CPU can train.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora_rank: 16
limits:
  context_tokens: 2048
  reply_tokens: 256
update:
  lr: 3e-5
