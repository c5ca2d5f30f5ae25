"""The operations that timing needs from a device. All calls into its driver are kept here."""

import contextlib
import ctypes
import functools
import os
import random
import sys
from abc import ABC, abstractmethod
from typing import Any

import torch

from benchlib.errors import InputError
from benchlib.machine.memory import CudaMeter, HostMeter, MemoryMeter
from benchlib.machine.nvml import Sensors

# The cache size of a device that does not report one. It is larger than any that we know of.
_ASSUMED_CACHE_BYTES = 128 << 20
# No GPU's clock is faster than this, so `Cuda.hold` waits at least as long as requested.
_MAX_CYCLES_PER_S = 3e9
# torch keeps blocks of up to 1 MiB and larger blocks in separate pools. Each pool gets a padding
# block with a size in one of these ranges.
_PADDING_BYTES = ((1, 1 << 20), (2 << 20, 16 << 20))

_EXCLUSIVE = (
    "The GPU is in exclusive-process mode, and another process is using it. That may be your own "
    "process, or another variant if each has its own process. Create your CUDA tensors in the "
    "set-up function, so that your own process does not open the GPU."
)


def open_gpus() -> list[int]:
    """Return the CUDA GPUs that this process has opened, without opening any others."""
    if not torch.cuda.is_initialized():
        return []
    is_open = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    return [index for index in range(torch.cuda.device_count()) if is_open(index)]


def wait_for_every_gpu() -> None:
    """Wait until every GPU that this process has opened is idle.

    A workload may use a GPU that was not declared. Without this wait, only its kernel launches
    would be timed.
    """
    for index in open_gpus():
        torch.cuda.synchronize(index)  # unlike an event, this waits for every stream
    if _has_mps() and torch.mps.current_allocated_memory():
        torch.mps.synchronize()


@functools.cache
def _has_mps() -> bool:
    return torch.backends.mps.is_available()


def has_started_cuda() -> bool:
    """Return whether this process has started CUDA's driver, which forks then can't use.

    This works only on Linux.
    """
    with contextlib.suppress(OSError):
        # Before the driver is started this call fails, and does not start it.
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
            return True
    return torch.cuda.is_initialized()


class Device(ABC):
    """A device on which work is timed. `open_device` picks the subclass."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all queued work has finished."""

    def may_have_queued_work(self) -> bool:
        return True

    def cache_bytes(self) -> int | None:
        """Return the size of a GPU's last-level cache.

        A CPU returns None, because its limits are measured for each size of data.
        """
        return None

    def evict_cache(self) -> None:
        """Empty the device's cache, for the setting `cold_cache`."""
        raise NotImplementedError("This device's cache can't be emptied.")

    def shift_memory(self, rng: random.Random) -> list[Any]:
        """Allocate blocks of random sizes. While they are kept, new buffers get other addresses."""
        return []

    def open_memory_meter(self) -> MemoryMeter | None:
        """Return a memory meter, or None if the device has no peak that can be reset."""
        return None

    def has_tf32(self) -> bool:
        """Return whether float32 products can be rounded to TF32."""
        return False

    def hardware(self) -> dict[str, Any]:
        """Return the hardware facts to record. Reports and the gate read the name from "gpu"."""
        return {}

    def software(self) -> dict[str, Any]:
        """Return the versions of this device's own libraries."""
        return {}


class Cpu(Device):
    def synchronize(self) -> None:
        wait_for_every_gpu()

    def may_have_queued_work(self) -> bool:
        return torch.cuda.is_initialized() or _has_mps()

    def open_memory_meter(self) -> MemoryMeter | None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError, AttributeError):
                return HostMeter()
        return None


class Cuda(Device):
    def __init__(self, index: int) -> None:
        self._filler: torch.Tensor | None = None
        self._properties = torch.cuda.get_device_properties(index)
        self._index = index
        try:
            torch.cuda.set_device(index)
            torch.cuda.synchronize(index)  # this creates the context, so a busy GPU fails here
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            if "busy or unavailable" in cause or self.sensors.is_exclusive():
                raise InputError(f"{_EXCLUSIVE} ({cause})") from None
            raise InputError(f"The device 'cuda:{index}' can't be opened: {cause}") from None

    @functools.cached_property
    def sensors(self) -> Sensors:
        return Sensors(getattr(self._properties, "uuid", None))

    def synchronize(self) -> None:
        wait_for_every_gpu()

    def hold(self, seconds: float) -> None:
        """Queue a kernel that keeps the GPU waiting for at least `seconds`."""
        torch.cuda._sleep(int(seconds * _MAX_CYCLES_PER_S))

    def mark(self, stream: torch.cuda.Stream | None = None) -> torch.cuda.Event:
        """Queue an event, which records the GPU's time when the stream reaches it."""
        event = torch.cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def cache_bytes(self) -> int:
        return getattr(self._properties, "L2_cache_size", _ASSUMED_CACHE_BYTES)

    def evict_cache(self) -> None:
        """Empty the L2 cache by writing a block of twice its size."""
        if self._filler is None:
            self._filler = self._block(2 * self.cache_bytes())
        self._filler.zero_()

    def shift_memory(self, rng: random.Random) -> list[Any]:
        return [self._block(rng.randrange(*limits)) for limits in _PADDING_BYTES]

    def open_memory_meter(self) -> MemoryMeter:
        return CudaMeter()

    def has_tf32(self) -> bool:
        return self._properties.major >= 8 and not torch.version.hip

    def hardware(self) -> dict[str, Any]:
        return {"gpu": self._properties.name}

    def software(self) -> dict[str, Any]:
        try:
            cudnn: int | str | None = torch.backends.cudnn.version()
        except RuntimeError:  # an older cuDNN is first on the path; most work does not need cuDNN
            cudnn = "unknown"
        return {"cuda": torch.version.cuda, "cudnn": cudnn, "driver": self.sensors.driver}

    def _block(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.int8, device=f"cuda:{self._index}")


class Mps(Device):
    def synchronize(self) -> None:
        torch.mps.synchronize()

    def cache_bytes(self) -> int:
        return _ASSUMED_CACHE_BYTES


def with_index(name: str) -> str:
    """Add the current GPU's index to the name "cuda", unless that index is 0.

    To torch, "cuda" means the current GPU, which in a new process would be the first one.
    """
    if name != "cuda" or not torch.cuda.is_initialized():
        return name
    index = torch.cuda.current_device()
    return f"cuda:{index}" if index else name


def open_device(name: str) -> Device:
    """Return the device with a name such as "cuda:1". Raise InputError if it is absent."""
    kind, _, index = name.partition(":")
    if kind == "cuda":
        if not torch.cuda.is_available():
            cause = "sees no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
            raise InputError(
                f"The device {name!r} is absent: torch {torch.__version__} {cause}. Use 'cpu'."
            )
        count = torch.cuda.device_count()
        if int(index or 0) >= count:
            raise InputError(f"The device {name!r} is absent: the last GPU is cuda:{count - 1}.")
        return Cuda(int(index or 0))
    if kind == "mps":
        if not torch.backends.mps.is_available():
            raise InputError("The device 'mps' is absent: it needs a Mac with Metal. Use 'cpu'.")
        return Mps()
    if kind == "cpu":
        return Cpu()
    raise InputError(f"benchlib can't time the device {name!r}. Use cpu, cuda, cuda:N or mps.")
