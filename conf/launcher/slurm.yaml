# @package _global_
# A Slurm job for each run. Set hydra.launcher.partition, and signal_delay_s to more than a cycle and a commit take.
defaults:
  - override /hydra/launcher: submitit_slurm
hydra:
  mode: MULTIRUN
  launcher:
    name: r2orch
    gpus_per_node: 1
    cpus_per_task: 16
    mem_gb: 128
    timeout_min: 1440
    signal_delay_s: 1200
    max_num_timeout: 30
