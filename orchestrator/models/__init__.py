"""Model loading, LoRA adapters and tree attention."""
