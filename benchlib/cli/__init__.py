"""The `benchlib` command."""
