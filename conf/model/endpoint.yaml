# @package _global_
# The model behind an OpenAI-compatible endpoint. The run writes and tests skills, and updates no weights.
model:
  api:
    url: ???
rollout:
  concurrency: 16
