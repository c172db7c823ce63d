# @package _global_
# A directory of games from tw-make, at tasks.path.
tasks:
  family: textworld
limits:
  max_depth: 2
  steps: 50
