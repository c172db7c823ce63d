# @package _global_
# Bamboogle, which has no passages.
defaults:
  - qa
tasks:
  dataset: chiayewken/bamboogle
  subset: null
  split: test
  heldout_split: null
