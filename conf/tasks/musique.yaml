# @package _global_
# MuSiQue.
defaults:
  - qa
tasks:
  dataset: dgslibisey/MuSiQue
  subset: null
  split: train
  heldout_split: validation
