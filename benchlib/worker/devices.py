"""What timing needs from a device: waiting for it, and emptying its cache."""

import torch

from benchlib.spec.errors import InputError


class Device:
    """The CPU, and the interface of the others."""

    def synchronize(self) -> None:
        """Returns once all queued work has finished."""
        # A workload may use a GPU that nobody declared; its launches alone would look instant.
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def evict_cache(self) -> None:
        raise NotImplementedError("This device's cache can't be emptied.")


class Cuda(Device):
    def __init__(self, index: int) -> None:
        torch.cuda.set_device(index)
        self._filler: torch.Tensor | None = None

    def synchronize(self) -> None:
        # Waits for every stream; events would see only the current one.
        torch.cuda.synchronize()

    def evict_cache(self) -> None:
        if self._filler is None:
            properties = torch.cuda.get_device_properties(torch.cuda.current_device())
            size = 2 * getattr(properties, "L2_cache_size", 128 << 20)
            self._filler = torch.empty(size, dtype=torch.int8, device="cuda")
        self._filler.zero_()


class Mps(Device):
    def synchronize(self) -> None:
        torch.mps.synchronize()


def open_device(name: str) -> Device:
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
    return Device()
