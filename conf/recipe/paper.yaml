# @package _global_
# R²Orch's own outer loop, around RAO.
label: paper
rollout:
  trees: 5
update:
  internalisation: 0
skills:
  hidden_share: 0.6
  test: bootstrap
  trial_groups: 36
  max_on_trial: 200
  candidate: thompson
  audit_share: 0.3
proposer:
  kind: llm
  score: paper
