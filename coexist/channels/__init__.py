"""Bounded queues from one function to another, and tensors that stay on the GPU. It runs in caller and worker.

channel       the public `Channel`, of which each process has one object
handle_set    that object's handles, and which of them a thread acts through
handle        one function's socket to the coordinator, and the ends that it has claimed
coordinator   the thread that assigns the two ends, and tells each when the other has gone
ends          `Writer` and `Reader`, between which the items go
handoff       GPU tensors in those items
transfers     how handles are sent with a call
closing       why a channel has closed, and the errors that follow
"""
