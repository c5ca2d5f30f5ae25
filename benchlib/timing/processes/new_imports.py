"""Tells what a pilot has imported, so that its template can import that for the later sides."""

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
    "scipy.linalg",
    "scipy.sparse",
    "scipy.special",
)


def libraries_since(module_count: int) -> list[str]:
    """The installed modules that were imported after `sys.modules` had that many, oldest first."""
    newest = list(itertools.islice(reversed(sys.modules), max(0, len(sys.modules) - module_count)))
    return list(filter(is_library, reversed(newest)))


def worth_preloading(libraries: Collection[str], job: Job) -> list[str]:
    names = list(_WORTH_PRELOADING)
    # As it loads, the compiler fixes the folder of its headers, and may start GPU helpers.
    if job.device == "cpu" and not job.cold_compile:
        names.append("torch._inductor.compile_fx")
    return [name for name in names if name in libraries]
