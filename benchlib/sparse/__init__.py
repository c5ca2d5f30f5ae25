"""Sparse inputs, generated or read from files, and workloads that run on them."""

from benchlib.sparse.files import read
from benchlib.sparse.generate import PATTERNS, random
from benchlib.sparse.layouts import (
    LAYOUTS,
    convert,
    fits_dense,
    nonzeros,
    sparsity,
    storage_bytes,
    to_scipy,
)
from benchlib.sparse.workloads import BACKENDS, variants, workload

__all__ = [
    "BACKENDS",
    "LAYOUTS",
    "PATTERNS",
    "convert",
    "fits_dense",
    "nonzeros",
    "random",
    "read",
    "sparsity",
    "storage_bytes",
    "to_scipy",
    "variants",
    "workload",
]
