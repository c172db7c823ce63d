"""Proposers: the task curriculum, which selects the tasks with the highest expected learnability."""
