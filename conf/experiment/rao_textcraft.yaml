# @package _global_
# RAO's TextCraft-Synth experiment, at 8K of context. Set tasks.path and tasks.heldout_path, and choose `hardware`.
defaults:
  - override /recipe: rao
  - override /model: qwen3_4b
  - override /tasks: textcraft
tasks:
  levels: [medium]
limits:
  max_depth: 6
  steps: 25
  context_tokens: 8192
  reply_tokens: 512
rollout:
  groups: 16
  trees: 8
