"""Tells what a worker has imported, so that its template can import that for later workers."""

import itertools
import sys

from benchlib.timing.machine.libraries import is_library
from benchlib.timing.spec.job import Job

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


class NewImports:
    """Watches from the moment that it is made."""

    def __init__(self) -> None:
        self._modules_at_start = len(sys.modules)

    def libraries(self) -> list[str]:
        count = max(0, len(sys.modules) - self._modules_at_start)
        newest = list(itertools.islice(reversed(sys.modules), count))
        return list(filter(is_library, reversed(newest)))

    def worth_preloading(self, job: Job) -> list[str]:
        names = list(_WORTH_PRELOADING)
        # As it loads, the compiler fixes the folder of its headers, and may start GPU helpers.
        if job.device == "cpu" and not job.cold_compile:
            names.append("torch._inductor.compile_fx")
        new = set(self.libraries())
        return [name for name in names if name in new]
