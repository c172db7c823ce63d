# @package _global_
# Two ranks train and six replicas sample. docs/scaling.md has the torchrun command.
sampler:
  kind: vllm
  devices: [2, 3, 4, 5, 6, 7]
rollout:
  concurrency: 1024
update:
  parallel: fsdp
