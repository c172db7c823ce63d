# @package _global_
# A workshop with 6 to 8 hidden rules, drawn from the seed.
cycles: 90
eval_every: 15
tasks:
  family: demo
limits:
  max_depth: 2
  steps: 5
  reply_tokens: 40
  tree_nodes: 12
sandbox:
  monty_fallback: true
rollout:
  groups: 8
  refills: 0
  max_idle: 1000  # a run with skills off must get as many rollouts
skills:
  per_node: 1
  margin: 0.25
