"""Decides who gets how much of which GPU, and watches that. Runs in the caller, and starts no worker."""
