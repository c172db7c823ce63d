# @package _global_
# Measures what the outer loop adds: three recipes on three seeds, at equal rollouts.
# Then: r2orch compare runs/ablation
run_dir: runs/ablation
cycles: 100000
rollouts: 8000
eval_every: 10
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      recipe: default,paper,rao
