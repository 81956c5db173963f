"""The `search` command. `search.__main__` is its installed entry point."""

from search.cli.commands import app, main

__all__ = ["app", "main"]
