# @package _global_
# A pretrained model on easy TextCraft tasks, sized for two CPU cores.
defaults:
  - override /model: smollm2
  - override /tasks: textcraft
cycles: 3
tasks:
  levels: [easy]
  heldout: 16
warm_start:
  trees: 120
  steps: 280
  batch: 1  # no padding
  lr: 7e-4
limits:
  max_depth: 3
  steps: 8
  reply_tokens: 128
  tree_nodes: 16
  output_chars: 200
rollout:
  groups: 4
  trees: 4
  refills: 0
  instructions: Write one Python cell. Delegate with launch_subagent, and end with finish.
