# @package _global_
# Oolong-Real, with RAO's settings. RAO scores its children with a judge: see scoring.children.
defaults:
  - longdoc
tasks:
  dataset: oolongbench/oolong-real
  subset: dnd
  split: validation
  heldout_split: test
limits:
  max_depth: 2
  steps: 15
  context_tokens: 32768
  output_chars: 40000
update:
  delegation_bonus: 0.4
