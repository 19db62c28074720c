"""The programs of a fork server and of a worker. Runs in those processes."""
