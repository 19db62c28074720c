"""Handles on worker processes and fork servers, and their output. Runs in the caller."""
