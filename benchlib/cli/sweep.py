"""Checks a sweep's configs, has each one run, and gathers the reports under one index."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchlib import store
from benchlib.cli.execution import REPORT, Order, execute
from benchlib.cli.index import DONE, Index
from benchlib.notebook.config import Config
from benchlib.notebook.rehearsal import check_values, forgetting_imports, rehearse
from benchlib.spec.cases import Case
from benchlib.spec.errors import InputError
from benchlib.spec.paths import expanded
from benchlib.spec.patterns import NoMatch

REFUSED = "refused"


@dataclass(frozen=True)
class Ending:
    """With no `status`, the order wrote its report."""

    order: Order
    status: str = ""
    reason: str = ""


Executor = Callable[[list[Order]], Iterator[Ending]]


def plan(configs: list[Config], root: Path, own_folders: bool, resume: bool) -> list[Order]:
    """With `own_folders`, a config's `out` beats its place in `root`."""
    orders = [Order(config, _folder(config, root, own_folders), resume) for config in configs]
    for folder, count in Counter(order.folder for order in orders).items():
        if count > 1:
            raise InputError(f"{count} configs would write to {folder}. Rename one.")
    for order in orders:
        if not (resume or order.config.parameters.get("resume")):
            store.check_vacant(order.folder)
    return orders


def _folder(config: Config, root: Path, own_folders: bool) -> Path:
    if own_folders and (out := config.parameters.get("out")):
        return config.path.parent / expanded(str(out))
    return root / config.name


def listed(configs: list[Config], filtered: bool) -> list[tuple[Config, list[Case]]]:
    """Each config with its cases, less the configs in which the filter leaves none."""
    from benchlib import api  # and with it torch, which running one config does not need here

    found: list[tuple[Config, list[Case]]] = []
    misses = []
    for config in configs:
        try:
            with forgetting_imports():
                benchmark = rehearse(config, listing=True)
            if benchmark is None:
                check_values(config)
                found += [] if filtered else [(config, [])]
                continue
            if filtered and "only" not in benchmark.settings:
                raise InputError("--only needs measure(..., **parameters.settings()).")
            found.append(
                (config, api.cases_of(benchmark.setup, benchmark.cases, benchmark.settings))
            )
        except NoMatch as miss:
            misses.append(miss)
        except InputError as error:
            where = "" if str(config.path) in str(error) else f"{config.path}: "
            raise InputError(f"{where}{error}") from None
    if not found:
        raise misses[0] if misses else InputError("These notebooks have no cases to filter.")
    return found


def run_here(orders: list[Order]) -> Iterator[Ending]:
    # The first checks its own values as it starts; a later one's mistake must not wait for hours.
    for order in orders[1:]:
        check_values(order.config)
    for number, order in enumerate(orders, 1):
        print(f"[{number}/{len(orders)}] {order.config.name}", file=sys.stderr)
        try:
            execute(order)
        except InputError as error:
            if number == 1:
                raise
            yield Ending(order, REFUSED, str(error))
        else:
            yield Ending(order)


def run_sweep(orders: list[Order], root: Path, executor: Executor) -> int:
    """The exit status."""
    index, statuses = Index(root, [order.folder for order in orders]), set()
    for ending in executor(orders):
        folder = ending.order.folder
        if ending.status:
            entry = index.stop(folder, ending.status, ending.reason)
            print(f"{ending.order.config.name}: {ending.status}. {ending.reason}", file=sys.stderr)
        else:
            entry = index.finish(folder)
            print(f"{entry.cases} {entry.headline}".strip(), file=sys.stderr)
            print(folder / REPORT, flush=True)
        statuses.add(entry.status)
    print(index.path)
    return 2 if REFUSED in statuses else int(statuses != {DONE})
