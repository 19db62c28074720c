"""Decides who gets how much of which GPU. It returns plans and verdicts, and starts no worker."""
