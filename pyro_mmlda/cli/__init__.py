"""The `pyro-mmlda` command."""
