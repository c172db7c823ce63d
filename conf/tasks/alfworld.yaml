# @package _global_
# What alfworld-download fetches.
defaults:
  - textworld
tasks:
  path: ${oc.env:ALFWORLD_DATA,'~/.cache/alfworld'}/json_2.1.1/train
  heldout_path: ${oc.env:ALFWORLD_DATA,'~/.cache/alfworld'}/json_2.1.1/valid_unseen
