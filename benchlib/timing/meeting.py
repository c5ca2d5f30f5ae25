"""A place for variants that live in different processes, such as two runs of pytest.

Each process has a `Party`, which holds its workload and runs its sides. One process directs the
measurement, and sends commands to each party through a `Guest`. Workloads are never sent.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from benchlib.results.records import PlaceName
from benchlib.spec.failures import CaseFailed
from benchlib.spec.job import Job, ProcessConfig
from benchlib.spec.workload import Given, Workload
from benchlib.timing.placement import choose_place, job_for
from benchlib.timing.places import Place, SideHandle
from benchlib.timing.request import Request

R = TypeVar("R")


class Guest(Protocol):
    """A handle to a `Party`, which may be in this process or in another one."""

    def call(self, method: Callable[..., R], *arguments: Any) -> R:
        """Return `method(party, *arguments)`."""


class _ChosenPlace(NamedTuple):
    """Where a party runs its sides."""

    name: PlaceName
    why_no_fork: str


class Party:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._threads = torch.get_num_threads()  # each side keeps the count that its code has set
        self._place: Place | None = None
        self._sides: dict[int, SideHandle] = {}

    def call(self, method: Callable[..., R], *arguments: Any) -> R:
        return method(self, *arguments)

    def prepare(self, request: Request, scratch: Path, obstacle: str) -> _ChosenPlace:
        """Choose a place for this party's sides. A nonempty `obstacle` forbids forking."""
        self.close()
        own_request = replace(
            request,
            setups=dict.fromkeys(request.setups, Given(self._workload)),
            process_configs=[ProcessConfig(self._threads)] * len(request.labels),
        )
        place = self._place = choose_place(own_request, scratch, None, obstacle)
        return _ChosenPlace(place.name, place.why_no_fork)

    def open_side(self, key: int, case: int, timeout: float) -> bool:
        """Open a side, and return whether it got a new process."""
        assert self._place is not None
        self._sides[key] = self._place.open(case, ProcessConfig(self._threads), timeout)
        return self._sides[key].is_new_process

    def run(self, key: int, command: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        return self._sides[key].call(command, *arguments)

    def has_side(self, key: int) -> bool:
        return self._sides[key].is_alive()

    def close_side(self, key: int) -> None:
        self._sides.pop(key).close()

    def preload(self, modules: list[str]) -> None:
        assert self._place is not None
        self._place.preload(modules)

    def close(self) -> None:
        place = self._place
        self._place = None
        self._sides = {}
        if place is not None:
            place.close()


def meet(guests: Sequence[Guest], request: Request, scratch: Path) -> Place:
    """Return a place with one guest for each case. If any guest cannot fork, none of them forks."""
    places = [guest.call(Party.prepare, request, scratch, "") for guest in guests]
    if obstacles := [place.why_no_fork for place in places if place.why_no_fork]:
        places = [guest.call(Party.prepare, request, scratch, obstacles[0]) for guest in guests]
    return _Meeting(job_for(request, scratch, None), guests, places[-1])


class _Meeting(Place):
    separates_sides = True
    has_lasting_luck = True  # each workload is built once, so its memory layout never changes

    def __init__(self, job: Job, guests: Sequence[Guest], chosen: _ChosenPlace) -> None:
        super().__init__(job)
        self.name, self.why_no_fork = chosen.name, chosen.why_no_fork
        self._guests = guests

    def _open(self, key: int, case: int, config: ProcessConfig, timeout: float) -> SideHandle:
        side = RelayedSide(self, self._guests[case], key)
        side.is_new_process = self._guests[case].call(Party.open_side, key, case, timeout)
        return side

    def preload(self, modules: list[str]) -> None:
        if not modules:
            return
        for guest in self._guests:
            guest.call(Party.preload, modules)

    def close(self) -> None:
        self.open_sides.clear()
        for guest in self._guests:
            with contextlib.suppress(CaseFailed):
                guest.call(Party.close)


class RelayedSide(SideHandle):
    """A handle to a side that a `Party` runs."""

    def __init__(
        self, place: Place, guest: Guest, key: int, on_close: Callable[[], None] | None = None
    ) -> None:
        self._place, self._guest, self._key, self._on_close = place, guest, key, on_close

    def _run(self, command: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        return self._guest.call(Party.run, self._key, command, arguments)

    def is_alive(self) -> bool:
        with contextlib.suppress(CaseFailed):
            return self._guest.call(Party.has_side, self._key)
        return False

    def close(self) -> None:
        if self._place.open_sides.pop(self._key, None):
            with contextlib.suppress(CaseFailed):
                self._guest.call(Party.close_side, self._key)
            if self._on_close:
                self._on_close()
