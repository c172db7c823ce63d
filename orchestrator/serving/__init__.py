"""Uses a trained agent: evaluates it, exports it, or solves a user's goal with it."""
