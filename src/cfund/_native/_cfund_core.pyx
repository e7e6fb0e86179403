"""The C library and all its wrappers, linked once, so that one loop can call every kernel.

threadpoolctl finds libraries by file name, hence this module's. The parts share these imports.
"""

import _thread
import gc
import itertools
import os
import threading
import time

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.number cimport PyNumber_AsSsize_t
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.ref cimport Py_INCREF, PyObject
from cpython.tuple cimport PyTuple_GetItem
from libc.math cimport NAN, fabs, isfinite
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.string cimport memcmp, memcpy, memset

from cfund._native.library cimport *

cnp.import_array()

include "context.pxi"
include "memory.pxi"
include "kernel.pxi"
include "recent.pxi"
include "copy.pxi"
include "sequence.pxi"
include "compiled.pxi"
include "conv.pxi"
include "map.pxi"
include "layers.pxi"
include "resample.pxi"
include "normalize.pxi"
include "embedding.pxi"
include "borders.pxi"
include "recurrent.pxi"
include "training.pxi"
include "optimizers.pxi"
include "signal.pxi"
