"""The file through which the reference passes its outputs to the other variants.

It holds a `Header`, and then a pair of a `Probe` and its `Output` for each further call.
"""

import contextlib
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cloudpickle

from benchlib.checks.closeness import Tolerance
from benchlib.checks.gradients import Gradient, Identity
from benchlib.results.records import Arithmetic
from benchlib.spec.failures import ScratchFull


class Output(NamedTuple):
    """A copy of the results of one call."""

    returned: Any  # a Snapshot, or the pickled output if the user has given a check function
    gradients: list[Gradient]


class Header(NamedTuple):
    """The first entry in the reference's file."""

    tolerance: Tolerance
    first: Any  # the `Output` of the first call, or None
    weights: list[Identity]


class Exchange(NamedTuple):
    """The file through which variants compare outputs, and how one variant uses it."""

    file: Path
    is_reference: bool  # the reference writes the file, and the others read it
    arithmetic: Arithmetic = Arithmetic()  # of this variant
    excused: frozenset[str] = frozenset()  # the parts of a state that rounding alone changes


class Probe(NamedTuple):
    """One untimed call. "same" repeats the first call, and "reseeded" uses another seed for it."""

    kind: Literal["same", "reseeded", "new in place", "new input", "call"]
    calls: int = 0  # for "call": how many calls the workload has had, this one included
    number: int = 0  # for new inputs: which input to use

    @property
    def has_new_values(self) -> bool:
        return self.kind in ("new in place", "new input")

    def describe(self) -> str:
        return {
            "same": "On a later call",
            "reseeded": "On a later call",
            "new in place": "With new values written into the same inputs",
            "new input": "With new inputs",
            "call": f"After {self.calls} calls of each",
        }[self.kind]


def noise_file(file: Path) -> Path:
    return file.with_suffix(".noise")


def write_entry(file: Path, mode: str, entry: object) -> None:
    try:
        with file.open(mode) as stream:
            cloudpickle.dump(entry, stream)
    except OSError as error:
        raise ScratchFull.of(file.parent, error) from None


def read_entries(file: Path) -> Iterator[Any]:
    with file.open("rb") as stream, contextlib.suppress(EOFError):
        while True:
            yield pickle.load(stream)
