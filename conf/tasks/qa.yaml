# @package _global_
# HotpotQA, or rows like it from tasks.path.
tasks:
  family: qa
  dataset: hotpotqa/hotpot_qa
  subset: distractor
  split: train
  heldout_split: validation
  options:
    metric: exact_match
    corpus: null
    search_url: null
    closed_book: false
limits:
  max_depth: 2
  steps: 12
