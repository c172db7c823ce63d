"""`python -m orchestrator` is the `r2orch` command."""

from orchestrator.cli.app import main

main()
