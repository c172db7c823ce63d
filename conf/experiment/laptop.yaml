# @package _global_
# A few minutes on a CPU, for short tasks that have solutions to imitate.
defaults:
  - override /model: smollm2
cycles: 4
commit_every: 4
warm_start:
  trees: 64
  steps: 40
  batch: 4
  lr: 1e-3
limits:
  max_depth: 0
  steps: 3
  reply_tokens: 32
rollout:
  groups: 4
  trees: 4
  refills: 0
  instructions: Write one Python cell.
tasks:
  heldout: 20
update:
  lr: 1e-4
