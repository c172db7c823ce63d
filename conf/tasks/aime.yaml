# @package _global_
# AIME 2024.
defaults:
  - math
tasks:
  dataset: HuggingFaceH4/aime_2024
  subset: null
  split: train
  heldout_split: null
