# @package _global_
# Any causal model that transformers loads: set model.name to its Hub id or its directory.
commit_every: 5
model:
  name: ???
  lora_rank: 32
update:
  lr: 3e-5
