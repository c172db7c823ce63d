"""The task protocol, the built-in task families, and the loaders that turn files and datasets into tasks."""
