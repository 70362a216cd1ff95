"""Allocation of temporary arrays for inner loops."""

import math

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from bigglm.core.arrays import Array, Floats


def allocate_pooled(size: int, dtype: DTypeLike) -> Array:
    """Allocate an uninitialized vector from Arrow's memory pool, which reuses mapped pages.

    Dask configures its workers' malloc to return every large block to the operating system, so each
    allocation causes page faults. In other processes malloc retains too many blocks.
    """
    return np.frombuffer(pa.allocate_buffer(np.dtype(dtype).itemsize * size + 8), dtype, size)


def allocate_scratch(*shape: int) -> Floats:
    """Allocate an uninitialized float64 array from Arrow's memory pool."""
    return allocate_pooled(math.prod(shape), np.float64).reshape(shape)
