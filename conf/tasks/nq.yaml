# @package _global_
# NQ-Open, which has no passages.
defaults:
  - qa
tasks:
  dataset: google-research-datasets/nq_open
  subset: null
  split: train
  heldout_split: validation
