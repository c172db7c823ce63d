# @package _global_
# Texts and labels from tasks.path. The reward is the only feedback.
tasks:
  family: classify
limits:
  max_depth: 0
  steps: 2
