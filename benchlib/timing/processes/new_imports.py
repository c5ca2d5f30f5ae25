"""Finds the libraries that a pilot imported, so that its template can preload them."""

import itertools
import sys
from collections.abc import Collection

from benchlib.machine.libraries import is_library
from benchlib.spec.job import Job

# These are slow to import, are often imported lazily, and do no harm before a set-up.
_WORTH_PRELOADING = (
    "torch._dynamo",
    "torch.utils.serialization",
    "torchvision",
    "torchao",
    "onnx",
    "scipy.linalg",
    "scipy.sparse",
    "scipy.special",
)


def libraries_since(module_count: int) -> list[str]:
    """Return the installed modules after the first `module_count` in `sys.modules`, in order."""
    newest = list(itertools.islice(reversed(sys.modules), max(0, len(sys.modules) - module_count)))
    return list(filter(is_library, reversed(newest)))


def worth_preloading(libraries: Collection[str], job: Job) -> list[str]:
    names = list(_WORTH_PRELOADING)
    # On import, the compiler decides on the folder for its headers, and may start GPU workers.
    if job.device == "cpu" and not job.cold_compile:
        names.append("torch._inductor.compile_fx")
    return [name for name in names if name in libraries]
