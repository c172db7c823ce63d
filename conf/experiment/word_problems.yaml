# @package _global_
# A teacher's traces and then RAO on arithmetic word problems, sized for a CPU.
# Set tasks.path, warm_start.teacher.url and warm_start.teacher.model.
defaults:
  - override /recipe: rao
  - override /model: smollm2
  - override /tasks: math
cycles: 6
commit_every: 2
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
tasks:
  heldout: 200
warm_start:
  trees: 160
  steps: 60
  batch: 4
  lr: 5e-4
  teacher:
    reply_tokens: 96
limits:
  max_depth: 0
  steps: 2
  reply_tokens: 96
rollout:
  groups: 12
  trees: 4
  refills: 0
  instructions: Solve the problem in one ```python block that calls finish(answer).
update:
  lr: 1e-4
