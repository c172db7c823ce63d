# @package _global_
# Likelihood training on the policy's own successes, without skills.
defaults:
  - rao
label: likelihood
update:
  credit: successes
