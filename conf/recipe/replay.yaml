# @package _global_
# RAO with self-imitation, and without skills or the Proposer.
defaults:
  - rao
label: replay
update:
  replay_steps: 24
