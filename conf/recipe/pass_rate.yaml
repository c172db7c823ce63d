# @package _global_
# RAO on tasks that are solved about half of the time. Without skills, that is what `bayes` looks for.
label: pass_rate
skills:
  enabled: false
