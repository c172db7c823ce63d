"""Metrics, terminal output, wandb logging, the HTML report and comparisons of runs."""
