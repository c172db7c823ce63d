# @package _global_
# One-step tasks with a hidden code for each colour of safe.
tasks:
  family: safes
  options:
    colours: 12
    words: 3
    choices: 16
limits:
  max_depth: 0
  steps: 1
  reply_tokens: 19
rollout:
  groups: 8
  refills: 0
  max_idle: 1000  # a run with skills off must get as many rollouts
  instructions: ""
skills:
  per_node: 1
  margin: 0.25
