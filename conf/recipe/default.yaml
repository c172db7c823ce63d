# @package _global_
# Skills are tested by e-values and trained into the weights by context distillation, on tasks that `bayes` selects.
label: default
