# @package _global_
# Admission and withdrawal of skills on a pretrained model, sized for two CPU cores.
defaults:
  - override /model: smollm2
  - override /tasks: safes
cycles: 40
eval_every: 10
commit_every: 5
tasks:
  heldout: 60
  options:
    colours: 3
warm_start:
  trees: 240
  steps: 60
  batch: 4
  lr: 1e-3
rollout:
  groups: 4
  trees: 4
update:
  lr: 2e-4
  rehearsals: 1
