# Every setting and its default is in docs/settings.md. Later entries here win over earlier ones.
defaults:
  - schema
  - _self_
  - sampler: auto
  - recipe: default
  - proposer: null
  - model: tiny
  - tasks: demo
  - hardware: null
  - launcher: null
  - team: null
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# A run has its own directory, so Hydra needs only one for a sweep's records.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    subdir: .
