# @package _global_
# Generated documents, or Oolong-style rows from tasks.path.
tasks:
  family: longdoc
  options:
    lines: [16, 128, 1024]
    readable: 4
limits:
  max_depth: 10
  steps: 15
  tree_nodes: 2048
  tree_tokens: 1000000
