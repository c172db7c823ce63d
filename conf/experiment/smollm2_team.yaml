# @package _global_
# For `r2orch team train`: two pretrained models on a GSM8K-style file, sized for a CPU.
defaults:
  - override /team: distillation
tasks:
  heldout: 48
commit_every: 10
team:
  members:
    expert:
      model: HuggingFaceTB/SmolLM2-360M-Instruct
    learner:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
  rounds: 2
  latent_steps: 8
  inner_steps: 20
  outer_steps: 40
  recompute: false
  reply_tokens: 128
  message_tokens: 64
  eval_batch: 24
