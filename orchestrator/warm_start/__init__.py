"""SFT before RL, on traces from a teacher model, a file or a scripted policy."""
