"""The functions and classes that users call. Runs in the caller."""
