"""Queues from one function to another: who holds them, their two ends, and tensors that stay on the GPU."""
