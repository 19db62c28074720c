"""The Python side of the shim, which holds a process tree to its budget at the driver. Runs in any process.

    counters     the shared memory in which the shim counts, and from which it reads its caps
    installing   the user's folder in which the shim takes the driver's name
    variables    the environment that makes a program load it
    self_test    whether it works with this host's driver
    probe        the program of that test

Its C source is in the folder `shim` of the repository, and is built into libshim.so here. broker/driver_caps.py has
the policy.
"""
