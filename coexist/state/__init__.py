"""What a worker inherits from the script: settings, sources and an interpreter. Runs in the caller and in workers."""
