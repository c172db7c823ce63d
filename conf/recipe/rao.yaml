# @package _global_
# The inner loop alone.
label: rao
skills:
  enabled: false
proposer:
  kind: uniform
