# @package _global_
# Rows from tasks.path. tasks.options.make names a function from a row to an environment.
tasks:
  family: interactive
  options:
    make: ???
    target: 1.0
limits:
  max_depth: 2
  steps: 50
