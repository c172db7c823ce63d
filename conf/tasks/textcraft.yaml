# @package _global_
# TextCraft-Synth from tasks.path, or generated worlds of the same kind without it.
tasks:
  family: textcraft
limits:
  tree_nodes: 2048
  tree_tokens: 1000000
