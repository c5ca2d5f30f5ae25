"""Compiles xnor.cu with NVRTC, which needs no GPU, and launches its kernels through the driver."""

import contextlib
import ctypes
import functools
import hashlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

THREADS = 256  # in a block
_SOURCES = ("instructions.cuh", "xnor.cu")
_OPTIONS = ("-std=c++17", "-default-device")

Argument = torch.Tensor | int | float | None


def _checked(result: tuple[Any, ...]) -> Any:
    """Return the value of a CUDA binding's (status, value) result, or raise if the call failed."""
    if int(result[0]):
        raise RuntimeError(result[0].name)
    return result[-1]


def _source() -> bytes:
    return b"".join(Path(__file__).with_name(name).read_bytes() for name in _SOURCES)


def compile_for(architecture: str) -> bytes:
    """Return the machine code for an architecture such as "sm_80"."""
    program = _checked(nvrtc.nvrtcCreateProgram(_source(), b"xnor.cu", 0, [], []))
    try:
        options = [option.encode() for option in (f"-arch={architecture}", *_OPTIONS)]
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(log.decode().strip("\0\n"))
        code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def machine_code(architecture: str) -> bytes:
    """Return the machine code, from torch's cache folder if possible. Compiling takes seconds."""
    key = hashlib.sha256(_source() + repr((_OPTIONS, nvrtc.nvrtcVersion()[1:])).encode())
    file = Path(torch.hub.get_dir()) / "benchlib" / f"xnor-{architecture}-{key.hexdigest()[:16]}"
    with contextlib.suppress(OSError):
        return file.read_bytes()
    code = compile_for(architecture)
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{uuid.uuid4()}")  # other processes may be writing it too
        draft.write_bytes(code)
        draft.replace(file)
    return code


class Module:
    """The kernels, loaded on one GPU."""

    def __init__(self, device: torch.device, architecture: str) -> None:
        self._device = device
        _checked(driver.cuInit(0))
        handle = _checked(driver.cuDeviceGet(device.index))
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(handle))  # torch uses this one
        with self._in_context():
            self._module = _checked(driver.cuModuleLoadData(machine_code(architecture)))
        self._function = functools.cache(self._load_function)

    def launch(self, name: str, blocks: int, shared_bytes: int, *arguments: Argument) -> None:
        """Queue a kernel on torch's current stream. None is passed as a null pointer."""
        values = tuple(a.data_ptr() if isinstance(a, torch.Tensor) else a or 0 for a in arguments)
        types = tuple(ctypes.c_double if type(a) is float else ctypes.c_longlong for a in arguments)
        stream = torch.cuda.current_stream(self._device).cuda_stream
        shape = (blocks, 1, 1, THREADS, 1, 1, shared_bytes)
        with self._in_context():
            function = self._function(name, shared_bytes)
            _checked(driver.cuLaunchKernel(function, *shape, stream, (values, types), 0))

    def _load_function(self, name: str, shared_bytes: int) -> Any:
        function = _checked(driver.cuModuleGetFunction(self._module, name.encode()))
        if shared_bytes:  # more than 48 KB has to be asked for
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
        return function

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        """Make this GPU's context current.

        The current one may be another GPU's, and a new thread has none.
        """
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()
