"""Chooses a GPU's kernel, and checks it before its first use in a process."""

import functools
import os
import warnings
from collections.abc import Iterator

import torch

from benchlib.binary.kernels import FLOATS, Kernel, PanelKernel
from benchlib.calls.stopwatch import Stopwatch
from benchlib.errors import InputError, Unsupported
from benchlib.machine.devices import Cpu
from benchlib.spec.workload import Workload

KERNEL_VARIABLE = "BENCHLIB_XNOR_KERNEL"
KERNELS = ("wgmma", "mma", "triton")

# The rows, depth and columns of the check. They give two panels in each direction, of which the
# second is partly filled, and enough depth to use each stage of shared memory twice.
_CHECK_SHAPE = (130, 7000, 131)
# The other dtypes use the same product kernel, so a small shape is enough to check their packing.
_PACKING_CHECK_SHAPE = (3, 200, 2)
# The size of the product that finds the fastest kernel. It fills a GPU, and takes less than a
# millisecond.
_RACE_SIDE = 4096
_RACE_CALLS = 3


@functools.cache
def kernel_for(device: torch.device) -> Kernel:
    failures: list[str] = []
    working = _working_kernels(device, failures)
    # Blackwell only emulates the one-bit instructions, so the Triton kernel may be faster there.
    if torch.cuda.get_device_capability(device)[0] > 9:
        chosen = min(working, key=lambda kernel: _race_time(kernel, device), default=None)
    else:
        chosen = next(working, None)
    if chosen is None:
        raise Unsupported(f"No XNOR kernel works on this GPU. {' '.join(failures)}")
    return chosen


def _candidates(device: torch.device) -> list[str]:
    if wanted := os.environ.get(KERNEL_VARIABLE, "").strip().lower():
        if wanted not in KERNELS:
            raise InputError(
                f"{KERNEL_VARIABLE} must be one of {', '.join(KERNELS)}, not {wanted!r}."
            )
        return [wanted]
    major = 0 if torch.version.hip else torch.cuda.get_device_capability(device)[0]
    if major == 9:
        return ["wgmma", "mma", "triton"]
    return ["mma", "triton"] if major >= 8 else ["triton"]


def _working_kernels(device: torch.device, failures: list[str]) -> Iterator[Kernel]:
    for name in _candidates(device):
        try:
            kernel = _load(name, device)
            problem = "" if _is_exact(kernel, device) else "its product is wrong"
        except ImportError as error:  # kernels are optional, so this gives no warning
            failures.append(f"The {name} kernel is not installed: {error}.")
            continue
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:
            problem = str(error).strip().partition("\n")[0] or type(error).__name__
        if problem:
            failures.append(f"The {name} kernel of the XNOR product is not used: {problem}.")
            warnings.warn(failures[-1], stacklevel=1)
        else:
            yield kernel


def _load(name: str, device: torch.device) -> Kernel:
    if name == "triton":
        from benchlib.binary.gpu import triton_kernels

        return PanelKernel(name, triton_kernels)
    from benchlib.binary.gpu.tensor_cores import TensorCoreKernel

    return TensorCoreKernel(name, device)


def _is_exact(kernel: Kernel, device: torch.device) -> bool:
    generator = torch.Generator().manual_seed(0)  # leave the user's random state unchanged

    def draw(*shape: int) -> torch.Tensor:
        return torch.randint(-1, 2, shape, generator=generator, dtype=torch.float64, device="cpu")

    def sign(x: torch.Tensor) -> torch.Tensor:
        return 1 - 2 * (x < 0).double()

    for dtype in FLOATS:
        rows, depth, columns = _CHECK_SHAPE if dtype == torch.float32 else _PACKING_CHECK_SHAPE
        a, b, bias = draw(rows, depth), draw(depth, columns), draw(columns)
        expected = (sign(a) @ sign(b) + sign(bias)) / 2
        packed = kernel.pack(a.to(device, dtype)), kernel.pack(b.to(device, dtype).T)
        out = torch.full((rows, columns), torch.nan, dtype=torch.float32, device=device)
        kernel.multiply(*packed, depth, out, bias.to(device, torch.float32), 0.5)
        if not torch.equal(out.cpu().double(), expected):
            return False
    return True


def _race_time(kernel: Kernel, device: torch.device) -> float:
    out = torch.ones(_RACE_SIDE, _RACE_SIDE, dtype=torch.float32, device=device)
    bits = kernel.pack(out)
    product = Workload(lambda: kernel.multiply(bits, bits, _RACE_SIDE, out, None, 1.0))
    watch = Stopwatch(product, Cpu())  # this waits for every GPU without changing the current one
    return min(watch.sample(1)[0] for _ in range(_RACE_CALLS))
