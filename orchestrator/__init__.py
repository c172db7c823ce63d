"""The inner loop (RAO), and the training cycle that connects it to the skill library and the Proposer."""

import os

# The libraries read these variables once, at import.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
# Weave would offer to trace, or start tracing, every request to an endpoint.
os.environ.setdefault("WANDB_DISABLE_WEAVE", "true")
