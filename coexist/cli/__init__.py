"""The `coexist` command."""
