# @package _global_
# Intent classification from rewards alone, sized for a CPU. Set tasks.path and tasks.heldout_path.
defaults:
  - override /model: smollm2
  - override /tasks: classify
cycles: 30
eval_every: 2
warm_start:
  trees: 960
  steps: 60
  batch: 16
  lr: 1e-3
limits:
  steps: 1
  reply_tokens: 24
rollout:
  refills: 0
  instructions: Classify the message.
skills:
  per_node: 1
  max_on_trial: 100
update:
  lr: 3e-4
