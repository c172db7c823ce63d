# @package _global_
# MATH, or rows like it from tasks.path.
tasks:
  family: math
  dataset: DigitalLearningGmbH/MATH-lighteval
  subset: null
  split: train
  heldout_split: test
  options:
    seconds: 5
limits:
  max_depth: 2
  steps: 8
