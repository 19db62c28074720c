"""The messages and shared files through which a caller and its workers talk. Runs in both."""
