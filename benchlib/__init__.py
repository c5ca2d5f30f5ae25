"""PyTorch benchmarks that can be trusted.

The marker PYTEST_DONT_REWRITE stops pytest from rewriting this package's assertions.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from benchlib._version import __version__ as __version__
from benchlib.errors import InputError, Unsupported
from benchlib.spec.cases import grid
from benchlib.spec.workload import Workload

if TYPE_CHECKING:
    from benchlib.api import compare, measure
    from benchlib.run import Comparison, Run, load

__all__ = [
    "Comparison",
    "InputError",
    "Run",
    "Unsupported",
    "Workload",
    "compare",
    "grid",
    "load",
    "measure",
]

# Every process that imports a part of benchlib runs this file. These names are imported on first
# use, so that measuring does not need pandas and `benchlib show` does not need torch.
_LAZY_NAMES = {
    "Comparison": "run",
    "Run": "run",
    "load": "run",
    "compare": "api",
    "measure": "api",
}
_LAZY_MODULES = (
    "arrays",
    "backends",
    "binary",
    "flops",
    "models",
    "notebook",
    "plots",
    "sparse",
    "spiking",
)


def __getattr__(name: str) -> Any:
    if name in _LAZY_NAMES:
        return getattr(import_module(f"benchlib.{_LAZY_NAMES[name]}"), name)
    if name in _LAZY_MODULES:
        return import_module(f"benchlib.{name}")
    raise AttributeError(f"module 'benchlib' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_LAZY_MODULES]


def load_ipython_extension(shell: Any) -> None:
    """Register the `%%compare` cell magic. IPython calls this for `%load_ext benchlib`."""
    from benchlib.progress import Progress

    with Progress():
        from benchlib.notebook import magic

        # Import these in advance, so that the first `%%compare` cell does not wait for them.
        import_module("benchlib.timing.measurement")
        import_module("benchlib.plots.overview")
    magic.register(shell)
