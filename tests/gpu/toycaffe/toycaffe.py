import ctypes
import os

_library = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libtoycaffe.so"))
grow = _library.toycaffe_grow
take_most = _library.toycaffe_take_most
