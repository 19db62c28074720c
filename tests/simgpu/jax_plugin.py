"""JAX tries its CUDA plug-in only if /dev/nvidia0 or the like exists, and the simulated GPU has no such file."""


def initialize():
    from jax._src import hardware_utils

    hardware_utils.has_visible_nvidia_gpu = lambda: True
