# @package _global_
# reasoning-gym's generators, at the first levels of their curricula.
tasks:
  family: reasoning_gym
  options:
    generators: [basic_arithmetic]
    levels: 4
    seconds: 5
limits:
  max_depth: 2
  steps: 8
