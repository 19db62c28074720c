"""Moves bytes between processes, by sockets and shared memory. It knows no framework, and runs in caller and worker.

connection   messages with blocks attached, over a socket (`sockets`) or a `mailbox`
leases       the blocks that a connection has received, until it returns them
pool         allocates blocks in `arenas` on the host or in `slabs` on a GPU, and reuses them
trimmer      the thread that frees idle pages
shared       `coexist.empty`
dlpack       finds a GPU tensor's bytes, and wraps a slab's block as a tensor
"""
