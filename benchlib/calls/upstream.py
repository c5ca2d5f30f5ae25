"""The random gradients from which `backward=True` starts a backward pass."""

import functools
import math
import zlib
from typing import Any

import torch

from benchlib.errors import InputError
from benchlib.values.leaves import leaves

# An upstream gradient repeats this many random values. The number is prime, so that the pattern
# does not line up with a tensor's rows.
_RANDOM_VALUES = 65_537

_NOTHING_TO_DIFFERENTIATE = (
    "backward=True needs an output to differentiate, and none of this function's outputs requires "
    "a gradient. Return a tensor that is computed from a floating-point argument or a parameter, "
    "without torch.no_grad() or .detach(), and leave the backward pass to benchlib."
)


class UpstreamGradients:
    """Random gradients for the outputs. They depend only on an output's path and shape."""

    def __init__(self) -> None:
        self._by_path: dict[str, torch.Tensor] = {}
        self._forms: dict[str, tuple[Any, ...]] = {}  # shape, strides, dtype and device, by path
        self._are_overwritten = False  # some backward kernels overwrite their upstream gradient

    def of(self, returned: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return the outputs that can be differentiated, and their upstream gradients."""
        outputs, gradients = [], []
        parts = [("output", returned)] if torch.is_tensor(returned) else leaves(returned)
        for path, output in parts:
            if not (isinstance(output, torch.Tensor) and output.requires_grad):
                continue
            if output.layout != torch.strided or output.is_nested:
                raise InputError(f"backward=True needs dense tensors, and {path} is not one.")
            form = output.shape, output.stride(), output.dtype, output.device
            if self._forms.get(path) != form:
                self._by_path[path] = _random_like(output, path)
                self._forms[path] = form
            outputs.append(output)
            gradients.append(self._by_path[path])
        if not outputs:
            raise InputError(_NOTHING_TO_DIFFERENTIATE)
        return outputs, gradients

    def look_for_changes(self) -> None:
        """Note whether a backward pass has overwritten any of the gradients."""
        kept = self._by_path.items()
        self._are_overwritten = not all(each.equal(_random_like(each, path)) for path, each in kept)

    def refill_if_changed(self) -> None:
        if self._are_overwritten:
            self._by_path = {path: _random_like(old, path) for path, old in self._by_path.items()}


def _random_like(output: torch.Tensor, path: str) -> torch.Tensor:
    """Return a random gradient with the output's memory layout, as a next layer would."""
    values = _random_values(path).to(output.device, output.dtype)
    count = output.numel()
    repeated = values.repeat(math.ceil(count / _RANDOM_VALUES))[:count]
    return torch.empty_like(output).copy_(repeated.view(output.shape))


@functools.lru_cache(maxsize=16)
def _random_values(path: str) -> torch.Tensor:
    """Return values with magnitudes from 0.25 to 0.75, so that none is close to 0 or 1."""
    generator = torch.Generator().manual_seed(zlib.crc32(path.encode()))
    values = torch.rand(_RANDOM_VALUES, generator=generator, dtype=torch.float32, device="cpu")
    return torch.where(values < 0.5, values - 0.75, values - 0.25)
