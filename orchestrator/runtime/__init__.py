"""Async, process and file I/O primitives. They do not depend on any training code."""
