"""Watches torch.compile, which falls back to eager code without a word."""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from benchlib.spec.errors import Unsupported
from benchlib.spec.records import Pilot


def use_private_cache(folder: Path) -> None:
    """The first process to use this folder compiles cold, and the later ones reuse its work."""
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    # Precompiled headers are kept under the temporary folder, outside the cache.
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder)


def activity() -> Counter[str]:
    """What torch.compile has done in this process so far."""
    if (utilities := sys.modules.get("torch._dynamo.utils")) is None:
        return Counter()
    counters = utilities.counters
    refusals = counters["unimplemented"]
    limit = sum(n for why, n in refusals.items() if "limit" in why.partition("\n")[0].lower())
    return Counter(
        frames=counters["frames"]["total"],
        graphs=counters["stats"]["unique_graphs"],
        breaks=max(sum(counters["graph_break"].values()), sum(refusals.values()) - limit),
        limit=limit,
    )


def require_compiler() -> None:
    """Switched off, torch.compile would hand back eager code."""
    if "1" in (os.environ.get("TORCHDYNAMO_DISABLE"), os.environ.get("TORCH_COMPILE_DISABLE")):
        raise Unsupported("An environment variable switches torch.compile off.")


def compile_or_refuse(function: Any, **options: Any) -> Any:
    require_compiler()
    return torch.compile(function, **options)


def require_graph(done: Counter[str]) -> None:
    if done["frames"] and not done["graphs"]:
        raise Unsupported("torch.compile captured no graph, so this would time eager code.")


def record(pilot: Pilot, first_call: Counter[str], all_calls: Counter[str]) -> None:
    if not all_calls["graphs"]:
        return
    pilot.graphs, pilot.graph_breaks = all_calls["graphs"], all_calls["breaks"]
    if first_call["graphs"]:
        pilot.compile_s = max(0.0, pilot.first_call_s - pilot.call_s)
    if all_calls["limit"]:
        pilot.warnings.append(
            "torch.compile reached its recompile limit, so some calls run eager code. "
            "Give each shape a case of its own."
        )
