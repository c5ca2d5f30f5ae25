"""Binary networks: the product of signs by XNOR and popcount, and layers that use it."""

from benchlib.binary import mnist
from benchlib.binary.cpu import kernel
from benchlib.binary.layers import MLP, Linear, sign
from benchlib.binary.product import Packed, matmul, pack
from benchlib.binary.variants import VARIANTS, workload

__all__ = [
    "MLP",
    "VARIANTS",
    "Linear",
    "Packed",
    "kernel",
    "matmul",
    "mnist",
    "pack",
    "sign",
    "workload",
]
