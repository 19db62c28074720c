"""Resolves options to a spec, reserves for it, and runs calls under a supervisor. Runs in the caller."""
