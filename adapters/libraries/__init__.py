"""The adapters of libraries that are no frameworks, one module for each."""
