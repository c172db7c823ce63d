# @package _global_
# DeepDive with RAO's limits, or rows like it from tasks.path. Set a corpus or a search_url.
tasks:
  family: research
  dataset: zai-org/DeepDive
  subset: null
  split: qa_rl
  heldout_split: null
  options:
    metric: exact_match
    corpus: null
    search_url: null
limits:
  max_depth: 4
  steps: 25
  context_tokens: 40000
  output_chars: 8000
