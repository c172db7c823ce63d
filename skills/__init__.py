"""Skill cards, the sequential tests that admit and withdraw them, and the SQL library that stores both."""
