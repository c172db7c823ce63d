# @package _global_
# MBPP+.
defaults:
  - code
tasks:
  dataset: evalplus/mbppplus
  subset: null
  split: test
  heldout_split: null
