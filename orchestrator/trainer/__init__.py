"""The optimizer step on weighted samples, on one rank or several."""
