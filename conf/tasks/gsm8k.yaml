# @package _global_
# GSM8K.
defaults:
  - math
tasks:
  dataset: openai/gsm8k
  subset: main
  split: train
  heldout_split: test
