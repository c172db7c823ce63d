# @package _global_
# The single-agent baseline of rao_textcraft: no children, and more steps.
defaults:
  - rao_textcraft
limits:
  max_depth: 0
  steps: 200
