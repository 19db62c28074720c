"""Bounded queues from one function to another, and tensors that stay on the GPU. Runs in both."""
