"""Samplers of the policy, and frozen worker models: in process, on vLLM or behind an endpoint."""
