"""Has cuDNN's dispatcher, loaded globally, look up a function of its own name in its back end."""

import ctypes
import sys

cudnn = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
descriptor = ctypes.c_void_p()
print("version", cudnn.cudnnGetVersion() // 10000)
print("created:", cudnn.cudnnCreateTensorDescriptor(ctypes.byref(descriptor)), bool(descriptor))
print("destroyed:", cudnn.cudnnDestroyTensorDescriptor(descriptor))
