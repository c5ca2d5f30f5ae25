"""What timing needs from a device: waiting for it, emptying its cache and measuring its memory."""

import contextlib
import sys
from abc import ABC, abstractmethod
from typing import Any

import torch

from benchlib.errors import InputError
from benchlib.timing.worker.memory import CudaMeter, HostMeter, MemoryMeter

# Older versions of torch don't tell the L2 cache's size. This is above that of the GPUs they know.
_ASSUMED_L2_BYTES = 128 << 20


class Device(ABC):
    """`open_device` picks the subclass."""

    @abstractmethod
    def synchronize(self) -> None:
        """Returns when all queued work has finished."""

    def evict_cache(self) -> None:
        """Empties the device's cache, for the setting `cold_cache`."""
        raise NotImplementedError("This device's cache can't be emptied.")

    def open_memory_meter(self) -> MemoryMeter | None:
        """None if the device keeps no peak that can be reset."""
        return None

    def hardware(self) -> dict[str, Any]:
        """What a run records beside the CPU. Reports and the gate read the name from "gpu"."""
        return {}

    def software(self) -> dict[str, Any]:
        """The versions of this device's own libraries."""
        return {}


class Cpu(Device):
    def synchronize(self) -> None:
        # A workload may use a GPU that nobody declared, and its launches alone would look instant.
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def open_memory_meter(self) -> MemoryMeter | None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError, AttributeError):
                return HostMeter()
        return None


class Cuda(Device):
    def __init__(self, index: int) -> None:
        torch.cuda.set_device(index)
        self._filler: torch.Tensor | None = None

    def synchronize(self) -> None:
        # This waits for every stream. An event would see only the current one.
        torch.cuda.synchronize()

    def evict_cache(self) -> None:
        """Writes twice the size of the L2 cache."""
        if self._filler is None:
            properties = torch.cuda.get_device_properties(torch.cuda.current_device())
            size = 2 * getattr(properties, "L2_cache_size", _ASSUMED_L2_BYTES)
            self._filler = torch.empty(size, dtype=torch.int8, device="cuda")
        self._filler.zero_()

    def open_memory_meter(self) -> MemoryMeter:
        return CudaMeter()

    def hardware(self) -> dict[str, Any]:
        return {"gpu": torch.cuda.get_device_name()}

    def software(self) -> dict[str, Any]:
        return {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}


class Mps(Device):
    def synchronize(self) -> None:
        torch.mps.synchronize()


def open_device(name: str) -> Device:
    """The device with a name such as "cuda:1". Raises InputError if this machine lacks it."""
    kind, _, index = name.partition(":")
    if kind == "cuda":
        if not torch.cuda.is_available():
            cause = "sees no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
            raise InputError(
                f"The device {name!r} is absent: torch {torch.__version__} {cause}. Use 'cpu'."
            )
        if int(index or 0) >= (count := torch.cuda.device_count()):
            raise InputError(f"The device {name!r} is absent: the last GPU is cuda:{count - 1}.")
        return Cuda(int(index or 0))
    if kind == "mps":
        if not torch.backends.mps.is_available():
            raise InputError("The device 'mps' is absent: it needs a Mac with Metal. Use 'cpu'.")
        return Mps()
    if kind == "cpu":
        return Cpu()
    raise InputError(f"benchlib can't time the device {name!r}. Use cpu, cuda, cuda:N or mps.")
