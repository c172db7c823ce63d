"""The curriculum: selects each group's task and skill test, and updates the skills and the Proposer from the result."""
