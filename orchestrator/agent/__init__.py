"""The text protocol between the host and a policy: prompts, the chat template and reply parsing."""
