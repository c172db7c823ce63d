# In the trainer's own process, on its own weights.
kind: local
