"""Confined REPLs for model-written code. A confined process imports this package, so this file stays empty."""
