"""Sets up a training run, holds its state and commits each cycle."""
