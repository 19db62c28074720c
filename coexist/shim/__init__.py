"""The Python side of the shim, which enforces the driver cap and moves a sleeper's memory. Runs in any process.

    counters        the shared memory in which the shim counts, and from which it reads its caps
    installing      the user's folder in which the shim takes the driver's name
    variables       the environment that makes a program load it
    self_test       whether it works with this host's driver
    probe           the program of that test
    sleep_control   the socket on which its sleep layer takes requests

Its C source is in the folder `shim` of the repository, and is built into libcap.so and libsleep.so here.
broker/driver_caps.py and broker/sleepers.py have the policy.
"""
