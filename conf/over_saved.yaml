# For eval and solve. `saved` is what a run or an exported agent stored.
defaults:
  - schema
  - saved
  - _self_
  - sampler: null
  - recipe: null
  - proposer: null
  - model: null
  - tasks: null
  - hardware: null
  - team: null
  - experiment: null
