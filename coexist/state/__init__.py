"""The script's settings, sources and interpreter, as a worker takes them over. Runs in both."""
