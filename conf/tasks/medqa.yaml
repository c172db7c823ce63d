# @package _global_
# MedQA, with four options.
defaults:
  - choice
tasks:
  dataset: GBaker/MedQA-USMLE-4-options
  subset: null
  split: train
  heldout_split: test
