"""PyTorch benchmarks that can be trusted.

pytest would rewrite the assertions of any package with a plug-in: PYTEST_DONT_REWRITE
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

# Python runs this file before any other module of the package, in new Pythons too. So these names
# are imported on first use: measuring needs no pandas, and `benchlib show` needs no torch.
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
    """`%load_ext benchlib` adds the `%%compare` cell magic."""
    from benchlib.progress import Progress

    with Progress():
        from benchlib.notebook import magic

        # The first answer would otherwise wait for these.
        import_module("benchlib.timing.measurement")
        import_module("benchlib.plots.overview")
    magic.register(shell)
