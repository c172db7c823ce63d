# @package _global_
# GPQA, whose terms must be accepted on the Hub first.
defaults:
  - choice
tasks:
  dataset: Idavidrein/gpqa
  subset: gpqa_main
  split: train
  heldout_split: null
