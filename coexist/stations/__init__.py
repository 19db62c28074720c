"""Runs calls that have been packed: the booking, the process, and its replacement."""
