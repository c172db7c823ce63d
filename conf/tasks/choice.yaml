# @package _global_
# MMLU, or rows like it from tasks.path.
tasks:
  family: choice
  dataset: cais/mmlu
  subset: all
  split: auxiliary_train
  heldout_split: test
  options:
    answers: auto
limits:
  max_depth: 2
  steps: 8
