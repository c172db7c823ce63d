# @package _global_
# A pretrained model on a GSM8K-style file, sized for two CPU cores.
defaults:
  - override /model: smollm2
  - override /tasks: math
cycles: 2
tasks:
  heldout: 16
limits:
  steps: 2
  reply_tokens: 128
rollout:
  groups: 4
  trees: 4
  refills: 0
