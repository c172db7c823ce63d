"""Hydra groups and experiments, installed as `r2orch_conf`."""
