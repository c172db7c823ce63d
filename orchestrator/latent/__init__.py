"""Latent teams (RecursiveMAS): frozen models that exchange hidden states. Only the links between them are trained."""
