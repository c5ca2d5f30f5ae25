"""Runs a recipe's printed code in a new Python process, and tests the result on other inputs.

A recipe may raise an error for inputs unlike the example, but must not give a wrong answer.
"""

import inspect
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch.utils._pytree import tree_map_only

from benchlib.copying import deep_copy
from benchlib.errors import InputError
from benchlib.machine.global_state import seed_everything
from benchlib.models.factories import as_input_error
from benchlib.studies.model import accuracy
from benchlib.studies.model.steps import Inputs, tensors
from benchlib.studies.model.subject import Subject

# Inputs are scaled by this factor, so that the model may take another branch.
_LARGER = 30
_SCRIPT = f"from {__name__} import main; main()"


@dataclass(frozen=True)
class Rehearsal:
    subject: Subject
    code: str
    is_training: bool
    batch: int
    limit: float  # on the relative error
    is_lossless: bool
    recompiles: bool  # true for torch.compile, which would recompile for each kind of input

    def problem(self, timeout: float) -> str:
        """Run the recipe in a new process, and return its problem or an empty string."""
        with tempfile.TemporaryDirectory(prefix="benchlib-") as folder:
            try:
                payload = cloudpickle.dumps(self)
            except Exception as error:
                return f"it can't be sent to a new Python process for testing: {error}"
            search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
            try:
                done = subprocess.run(
                    [sys.executable, "-c", _SCRIPT, folder],
                    input=payload,
                    capture_output=True,
                    timeout=timeout,
                    env=os.environ | {"PYTHONPATH": search_path},
                )
            except subprocess.TimeoutExpired:
                return f"its printed code gave no result within {timeout:g} s"
            if (answer := Path(folder, "answer")).exists():
                return answer.read_text(encoding="utf-8")
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return f"its printed code crashes a new Python process: {cause}"

    def run(self, folder: Path) -> None:
        """Run the recipe in `folder` and test it. Raise InputError if it has a problem."""
        model, inputs = self.subject.build(), self.subject.inputs(self.batch)
        trials = list(self._trials(model, inputs))  # before chdir, since they may read files
        names = {"model": deep_copy(model), "example_inputs": deep_copy(inputs.example)}
        os.chdir(folder)
        with as_input_error("its printed code fails"):
            exec(self.code, names)
        model.train(self.is_training)
        for what, trial, may_raise in trials:
            try:
                expected = _output(model, trial)
            except Exception:
                continue  # the model itself does not take these
            try:
                with as_input_error(f"its printed code fails on {what}"):
                    actual = _output(names["model"], trial)
            except InputError:
                if may_raise:
                    continue
                raise
            if [t.shape for t in expected] != [t.shape for t in actual]:
                raise InputError(f"its printed code gives the wrong shape on {what}")
            error = accuracy.relative_error(expected, actual)
            if not error <= self.limit:  # also true for NaN
                raise InputError(f"its printed code has a relative error of {error:.2g} on {what}")

    def _trials(self, model: Any, inputs: Inputs) -> Iterator[tuple[str, Inputs, bool]]:
        """Yield each test's name, its inputs, and whether the recipe may raise an error on them."""
        yield "the example", inputs, False
        if (other := self.subject.other_inputs(self.batch)) is not None:
            yield "other values", other, False
        if self.recompiles:
            return
        if self.is_lossless:
            args, keywords = tree_map_only(torch.Tensor, _enlarged, (inputs.args, inputs.keywords))
            yield "larger values", replace(inputs, args=args, keywords=keywords), True
        for batch in {1, self.batch + 1} - {self.batch}:
            try:
                resized = self.subject.inputs(batch)
            except Exception:
                continue
            yield f"a batch of {batch}", resized, True
        parameters = list(inspect.signature(model.forward).parameters.items())
        for name, parameter in parameters[len(inputs.args) :]:
            value = inputs.keywords.get(name, parameter.default)
            if type(value) in (bool, int, float):
                changed = not value if isinstance(value, bool) else 2 * value + 1
                keywords = inputs.keywords | {name: changed}
                yield f"{name}={changed}", replace(inputs, keywords=keywords), True


def _enlarged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor * _LARGER if tensor.is_floating_point() else tensor


def _output(model: Any, inputs: Inputs) -> list[torch.Tensor]:
    seed_everything(0)  # for dropout
    with torch.no_grad():
        return [tensor.cpu().clone() for tensor in tensors(deep_copy(inputs).call(model))]


def main() -> None:
    folder = Path(sys.argv[1])
    problem = ""
    try:
        pickle.load(sys.stdin.buffer).run(folder)
    except InputError as error:
        problem = str(error)
    (folder / "answer").write_text(problem, encoding="utf-8")
