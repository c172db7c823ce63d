# @package _global_
# HumanEval, or rows like it from tasks.path.
tasks:
  family: code
  dataset: openai/openai_humaneval
  subset: null
  split: test
  heldout_split: null
  options:
    seconds: 20
team:
  temperature: 0.2
limits:
  max_depth: 2
  steps: 8
  reply_tokens: 1024
