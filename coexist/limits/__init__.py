"""Puts caps in force in frameworks' allocators. Runs in any process that uses a framework."""
