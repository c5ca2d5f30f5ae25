"""PyTorch benchmarks that can be trusted."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from benchlib.spec.cases import grid
from benchlib.spec.errors import InputError, Unsupported
from benchlib.spec.workload import Workload

if TYPE_CHECKING:
    from benchlib.analysis.run import Run, load
    from benchlib.api import compare, measure

__version__ = "0.1.0"
__all__ = ["InputError", "Run", "Unsupported", "Workload", "compare", "grid", "load", "measure"]

# Imported on first use, because workers import this package and must stay free of pandas.
_HOMES = {"Run": "analysis.run", "load": "analysis.run", "compare": "api", "measure": "api"}
_SUBMODULES = (
    "arrays",
    "backends",
    "binary",
    "calibration",
    "flops",
    "models",
    "notebook",
    "own_model",
    "plots",
    "sparse",
    "spiking",
)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"benchlib.{_HOMES[name]}"), name)
    if name in _SUBMODULES:
        return import_module(f"benchlib.{name}")
    raise AttributeError(f"module 'benchlib' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext benchlib` adds the `%%compare` cell magic."""
    import_module("benchlib.notebook.magic").register(shell)
