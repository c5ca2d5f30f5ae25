"""Watches torch.compile, which falls back to eager code without saying so."""

import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchlib.errors import Unsupported
from benchlib.results.records import Compilation

# The wording of this reason differs between versions of torch.
_LIMIT_REASON = re.compile(r".*(recompile|cache.size).limit")


def use_private_cache(folder: Path) -> None:
    """Make torch.compile and Triton keep their caches in this folder.

    The first process to use the folder compiles from scratch, and later ones reuse its work.
    """
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    # Precompiled headers are kept under the temporary folder, outside the cache.
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder)


class Activity(NamedTuple):
    """Counts of what torch.compile has done."""

    frames: int = 0  # rises with each attempt to compile a function, but is not an exact count
    graphs: int = 0
    # torch has three counts of graph breaks, and each of them leaves out some kinds.
    logged_breaks: int = 0
    unimplemented: int = 0
    break_reasons: int = 0
    limit_hits: int = 0  # how often it gave up at its recompilation limit

    def since(self, earlier: "Activity") -> "Activity":
        return Activity(*(max(0, new - old) for new, old in zip(self, earlier, strict=True)))


def activity() -> Activity:
    """Return what torch.compile has done in this process so far."""
    if (utilities := sys.modules.get("torch._dynamo.utils")) is None:
        return Activity()
    counters = utilities.counters
    graphs = counters["stats"]["unique_graphs"]
    reasons = counters["unimplemented"]  # these include reaching the recompilation limit
    limit_hits = sum(count for reason, count in reasons.items() if _LIMIT_REASON.match(reason))
    return Activity(
        frames=counters["frames"]["total"] + graphs,  # torch counts no frame if fullgraph=True
        graphs=graphs,
        logged_breaks=sum(counters["graph_break"].values()),
        unimplemented=sum(reasons.values()) - limit_hits,
        break_reasons=len(utilities.graph_break_reasons),
        limit_hits=limit_hits,
    )


def require_compiler() -> None:
    """Raise Unsupported if torch.compile is switched off, since it would return eager code."""
    if "1" in (os.environ.get("TORCHDYNAMO_DISABLE"), os.environ.get("TORCH_COMPILE_DISABLE")):
        raise Unsupported(
            "An environment variable switches torch.compile off. "
            "Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE."
        )


def compile_or_refuse(function: Any, **options: Any) -> Any:
    require_compiler()
    return torch.compile(function, **options)


def require_graph(done: Activity) -> None:
    if done.frames and not done.graphs:
        raise Unsupported("torch.compile captured no graph, so this would time eager code.")


def compilation(all_calls: Activity, first_call: Activity, first_extra_s: float) -> Compilation:
    """Summarise what torch.compile has done in a pilot.

    `first_extra_s` is how much longer the first call took than a call after the warm-up.
    """
    if not all_calls.graphs:
        return Compilation()
    return Compilation(
        seconds=max(0.0, first_extra_s) if first_call.graphs else None,
        graphs=all_calls.graphs,
        graph_breaks=max(all_calls.logged_breaks, all_calls.unimplemented, all_calls.break_reasons),
        reached_limit=bool(all_calls.limit_hits),
    )
