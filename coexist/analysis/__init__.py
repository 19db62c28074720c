"""Finds out what a function uses, without running it. Runs in whichever process pickles."""
