# @package _global_
# Your own class: set tasks.family=file.py:Class.
tasks:
  family: ???
limits:
  max_depth: 2
  steps: 12
