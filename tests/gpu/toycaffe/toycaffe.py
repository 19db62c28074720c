import ctypes
import os

grow = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libtoycaffe.so")).toycaffe_grow
