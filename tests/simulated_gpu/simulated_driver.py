"""Replaces the calls of `cuda.bindings.driver`, and runs the kernels in emulator.cpp."""

import contextlib
import ctypes
import enum
import functools
import hashlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

import timeline

_HERE = Path(__file__).parent
_KERNELS = _HERE.parents[1] / "benchlib/binary/gpu/xnor.cu"
_DEFAULT_SHARED_BYTES = 48 << 10


class CUresult(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_INVALID_CONTEXT = 201
    CUDA_ERROR_NOT_FOUND = 500
    CUDA_ERROR_LAUNCH_FAILED = 719


_OK = CUresult.CUDA_SUCCESS
_pushed = []
_shared_limits = {}


@functools.cache
def _emulator():
    sources = (_HERE / "emulator.cpp", _KERNELS)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    library = Path(tempfile.gettempdir()) / f"xnor-emulator-{os.getuid()}-{digest}.so"
    if not library.exists():
        draft = library.with_suffix(f".{os.getpid()}")
        options = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing"]
        options += ["-U_FORTIFY_SOURCE", f"-I{_KERNELS.parent}"]
        subprocess.run(["g++", *options, sources[0], "-o", draft], check=True)
        draft.replace(library)
    return ctypes.CDLL(library)


def install():
    with contextlib.suppress(ImportError):
        from cuda.bindings import driver

        for name, function in globals().items():
            if name.startswith("cu"):
                assert hasattr(driver, name), name
                setattr(driver, name, function)


def cuInit(flags):
    return (_OK,)


def cuDeviceGet(ordinal):
    return _OK, ordinal + 0


def cuDevicePrimaryCtxRetain(dev):
    return _OK, dev


def cuCtxPushCurrent(ctx):
    _pushed.append(ctx)
    return (_OK,)


def cuCtxPopCurrent():
    return _OK, _pushed.pop()


def cuModuleLoadData(image):
    if not _pushed:
        return CUresult.CUDA_ERROR_INVALID_CONTEXT, None
    return _OK, image


def cuModuleGetFunction(hmod, name):
    return (_OK, name.decode()) if name in hmod else (CUresult.CUDA_ERROR_NOT_FOUND, None)


def cuFuncSetAttribute(hfunc, attrib, value):
    _shared_limits[hfunc] = value
    return (_OK,)


def cuLaunchKernel(f, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
    if not _pushed:
        return (CUresult.CUDA_ERROR_INVALID_CONTEXT,)
    fits = gx > 0 and shared <= _shared_limits.get(f, _DEFAULT_SHARED_BYTES)
    if not fits or (gy, gz, bx, by, bz) != (1, 1, 256, 1, 1):
        return (CUresult.CUDA_ERROR_INVALID_VALUE,)
    arguments = [kind(value) for value, kind in zip(*parameters, strict=True)]
    integers = (ctypes.c_longlong * 10)(*(a for a in arguments if type(a) is ctypes.c_longlong))
    real = next((a for a in arguments if type(a) is ctypes.c_double), ctypes.c_double())
    library = _emulator()
    began, start = timeline.now(), time.process_time()
    failed = library.launch(getattr(library, f), gx, shared, integers, real)
    timeline.set_clock(began)
    timeline.streams[stream - 1].launch(time.process_time() - start)
    return (CUresult.CUDA_ERROR_LAUNCH_FAILED if failed else _OK,)
