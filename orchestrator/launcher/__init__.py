"""Starts training jobs: Hydra, sweeps, GPU locks and the timing probe."""
