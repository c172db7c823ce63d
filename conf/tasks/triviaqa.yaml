# @package _global_
# TriviaQA, without passages.
defaults:
  - qa
tasks:
  dataset: mandarjoshi/trivia_qa
  subset: rc.nocontext
  split: train
  heldout_split: validation
