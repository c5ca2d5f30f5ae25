"""Turns result files of jcjohnson/cnn-benchmarks into a run."""

import json
import re
from pathlib import Path, PurePosixPath
from statistics import fmean
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from benchlib.errors import InputError
from benchlib.files import decode_text
from benchlib.results import store
from benchlib.results.manifest import StoredSettings, SystemInfo
from benchlib.results.records import Pilot, Round, Trial, Work
from benchlib.spec.cases import MAX_CASES, Case
from benchlib.spec.settings import Count, first_problem, no_bool

MAX_BYTES = 16 << 20  # a real result file has a few kilobytes
MAX_FILES = MAX_CASES  # each file may be a case of its own

_Time = Annotated[float, BeforeValidator(no_bool), Field(ge=1e-12, le=1e9)]
_Times = Annotated[list[_Time], Field(min_length=1)]


class _Options(BaseModel, protected_namespaces=()):
    model_t7: str
    batch_size: Count
    image_height: Count
    image_width: Count


class _Result(BaseModel):
    forward_times: _Times
    backward_times: _Times
    total_times: _Times
    gpu_name: Annotated[str, Field(pattern=r"\S")]
    cudnn_version: Annotated[int, BeforeValidator(no_bool)] | str
    opt: _Options


def _with_lower_case_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {name.strip().lower(): value for name, value in pairs}
    if len(found) < len(pairs):
        raise ValueError("a name is given twice")
    return found


def _read(path: Path) -> _Result:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError("it is larger than the limit of 16 MiB")
        result = _Result.model_validate(
            json.loads(decode_text(data), object_pairs_hook=_with_lower_case_keys)
        )
        if not len(result.forward_times) == len(result.backward_times) == len(result.total_times):
            raise ValueError("its lists of times differ in length")
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    except ValidationError as error:
        raise InputError(
            f"{path} is not a cnn-benchmarks result: {first_problem(error)}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a cnn-benchmarks result: {error}.") from None
    return result


def _case(result: _Result) -> Case:
    """Return the result's case, with the names and axes of the convnets notebook."""
    options, version = result.opt, str(result.cudnn_version).strip().lower()
    stem = PurePosixPath(options.model_t7.strip().replace("\\", "/")).stem.lower()
    model = re.sub(r"^resnet-", "resnet", stem).replace("googlenet-v1", "googlenet")
    machine = result.gpu_name.strip()
    if version.isdigit():  # 5105 stands for cuDNN 5.1
        machine += f", cuDNN {int(version) // 1000}.{int(version) % 1000 // 100}"
    elif machine.lower() != "cpu":
        machine += ", no cuDNN" if version in ("none", "") else f", cuDNN {version}"
    height, width = options.image_height, options.image_width
    size = height if height == width else f"{height}x{width}"
    axes = {"model": model, "batch": options.batch_size, "size": size, "mode": "training"}
    return {"benchmark": "convnet", "machine": machine, **axes}


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Hidden files are skipped: macOS adds one for each file, and editors leave some behind.
    files = []
    for file in sorted(path.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        if file.suffix.lower() == ".json" and file.is_file() and not is_hidden:
            files.append(file)
    if not 0 < len(files) <= MAX_FILES:
        raise InputError(
            f"{path} holds {len(files):,} .json files, but must hold 1 to {MAX_FILES:,}."
        )
    return files


def import_results(path: Path, out: Path) -> tuple[int, int]:
    """Import the result files at `path` as a run, and return the numbers of files and cases.

    Each file comes from one process, so it becomes one round.
    """
    store.check_vacant(out)
    files = _files(path)
    grouped: dict[tuple[tuple[str, Any], ...], list[_Result]] = {}
    for result in map(_read, files):
        grouped.setdefault(tuple(_case(result).items()), []).append(result)
    cases = sorted(grouped, key=str)
    manifest = store.new_manifest(
        StoredSettings(compare=None, threads=None, check=False),
        SystemInfo(hardware={}, software={}, flags={}, variables={}),
        [dict(case) for case in cases],
    )
    manifest["imported_from"] = "cnn-benchmarks"
    with store.open_run(out, manifest, resume=False) as (_, journal):
        for case, axes in enumerate(cases):
            trials = [_trial(case, result) for result in grouped[axes]]
            means = {
                f"{phase}_mean_s": fmean(s for trial in trials for s in trial.phases[phase])
                for phase in ("forward", "backward")
            }
            journal.add(Pilot(case=case, work=Work(items=dict(axes)["batch"]), details=means))
            for number, trial in enumerate(trials):
                journal.add(Round(number=number, trials=[trial]))
    return len(files), len(cases)


def _trial(case: int, result: _Result) -> Trial:
    phases = {"forward": result.forward_times, "backward": result.backward_times}
    turns = list(range(len(result.total_times)))
    return Trial(case=case, loops=1, seconds=result.total_times, turns=turns, phases=phases)
