# @package _global_
# What `make demo` runs: the default run with a shorter warm start, half the trees in a group and a wider margin.
cycles: 54
eval_every: 18
commit_every: 6
warm_start:
  trees: 600
  steps: 400
rollout:
  trees: 4
skills:
  margin: 0.4
  max_on_trial: 8
