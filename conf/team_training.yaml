# For `r2orch team train`.
defaults:
  - schema
  - _self_
  - tasks: gsm8k
  - model: null
  - team: sequential
  - experiment: null
label: team
commit_every: 50
