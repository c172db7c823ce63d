# @package _global_
# Jobs side by side on this machine. With GPUs, each waits for its own.
defaults:
  - override /hydra/launcher: joblib
hydra:
  mode: MULTIRUN
  launcher:
    n_jobs: 8
    batch_size: 1
