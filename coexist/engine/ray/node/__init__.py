"""The actor that acts for a caller on a Ray node. Runs on that node."""
