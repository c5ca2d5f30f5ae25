"""`benchlib compare`: times variants that are defined in files.

A file follows KernelBench's convention, or is named as `file.py:function`. Only the set-up imports
it, so the import happens in the process that measures it.
"""

import importlib.machinery
import importlib.util
import math
import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from benchlib import api
from benchlib.calls.feed import Feed
from benchlib.calls.user_data import read_data
from benchlib.checks.closeness import Tolerance
from benchlib.checks.outputs import compare_outputs
from benchlib.checks.snapshots import Snapshot, snapshot
from benchlib.comparing import require_several_inputs, unique_names
from benchlib.errors import InputError, suggestion
from benchlib.files import expand_user
from benchlib.machine.global_state import seed_everything
from benchlib.run import Run
from benchlib.spec.cases import grid
from benchlib.spec.settings import check_settings
from benchlib.spec.workload import Workload, check_tolerances
from benchlib.timing.fork_safety import system_can_fork
from benchlib.values.contents import is_array


class Source(NamedTuple):
    """A command-line argument of the form `file.py:name` or `file.py`."""

    path: Path
    name: str  # empty under KernelBench's convention

    @classmethod
    def parse(cls, text: str) -> "Source":
        file, _, name = text.rpartition(":")
        if not (file and name.isidentifier()):
            file, name = text, ""
        if not (path := expand_user(file).absolute()).is_file():
            hint = suggestion(path.name, (p.name for p in path.parent.glob("*.py")), or_list=False)
            raise InputError(f"There is no file {file}. {hint}".strip())
        return cls(path, name)

    def load(self, name: str = "") -> Any:
        module = _import(self.path)
        name = name or self.name
        if not hasattr(module, name):
            hint = suggestion(name, (n for n in vars(module) if n[0] != "_"), or_list=False)
            raise InputError(f"{self.path.name} defines no {name}. {hint}".strip())
        return getattr(module, name)


def _import(path: Path) -> ModuleType:
    """Import a file once.

    The module is named after the whole path, because two files may have the same name.
    """
    name = f"compared_{zlib.crc32(bytes(path)):x}"
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        sys.path.insert(0, str(path.parent))  # as Python does for a script
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            # Bypass the bytecode cache. It records the file's modification time in whole seconds,
            # and an automated kernel search can rewrite the file more often than that.
            exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
        except BaseException:
            del sys.modules[name]  # or the next variant would use a half-imported module
            raise
    return sys.modules[name]


@dataclass(frozen=True)
class _Files:
    """The set-up function for the compared files. The first source is the reference."""

    sources: dict[str, Source]
    inputs: Source | None
    device: str
    seed: int
    backward: bool
    rtol: float | None
    atol: float | None

    def __call__(self, variant: str) -> Workload:
        source = self.sources[variant]
        function = source.load() if source.name else self._model(variant)
        return Workload(function, inputs=self._inputs(), rtol=self.rtol, atol=self.atol)

    @property
    def _reference(self) -> Source:
        return next(iter(self.sources.values()))

    def _model(self, variant: str) -> Callable[..., Any]:
        if variant == next(iter(self.sources)):
            model = self._build(self._reference, "Model")
        else:
            model = self._candidate(self.sources[variant])
        return model if self.backward else torch.no_grad()(model.__call__)

    def _build(self, source: Source, class_name: str) -> Any:
        model_class = source.load(class_name)
        get_init_inputs = self._reference.load("get_init_inputs")
        seed_everything(self.seed)  # after the imports, which may draw random numbers
        arguments = self._on_device(get_init_inputs())
        seed_everything(self.seed)
        return model_class(*arguments).to(self.device)

    def _candidate(self, source: Source) -> Any:
        """Build the candidate, with the reference's weights if they bring its output closer."""
        model = self._build(source, "ModelNew")
        if self._reference.name or not model.state_dict():
            return model
        reference = self._build(self._reference, "Model")
        if not (weights := _differing_weights(reference, model)):
            return model

        def build(loaded: dict[str, torch.Tensor]) -> Any:
            """Build a new model, because a model may cache values derived from its weights."""
            model = self._build(source, "ModelNew")
            model.load_state_dict(loaded, strict=False)
            return model

        # The candidate may already hold the right weights in another form, such as with a scale
        # folded in.
        expected = self._output(reference)
        own_error, loaded_error = (
            _error(expected, self._output(candidate)) for candidate in (model, build(weights))
        )
        return build(weights if loaded_error < own_error else {})

    def _output(self, model: Any) -> Snapshot:
        call = Feed(self._inputs(), self.seed).copy_of(0).bind(model)
        seed_everything(self.seed)
        with torch.no_grad():
            return snapshot(call())

    def _inputs(self) -> Any:
        if self.inputs is None and self._reference.name:
            return None
        source = self.inputs.load() if self.inputs else self._reference.load("get_inputs")
        if not callable(source):
            require_several_inputs(source)
            return read_data(self._on_device(list(source)), self.seed)
        return lambda: self._on_device(source())

    def _on_device(self, values: Any) -> Any:
        if self.device == "cpu":
            return values
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), values)


def _error(expected: Snapshot, actual: Snapshot) -> float:
    error = compare_outputs(expected, actual, Tolerance(), explains=False).relative_error
    return math.inf if error is None else error


def _differing_weights(reference: Any, model: Any) -> dict[str, torch.Tensor]:
    """Return copies of the reference's weights that differ from the model's.

    The keys are the model's names for the weights. Weights are paired by name and shape. The rest
    are paired in order, if all their shapes match.
    """
    theirs, own = (
        {name: value for name, value in each.state_dict().items() if is_array(value)}
        for each in (reference, model)
    )
    pairs = {name: name for name in own if name in theirs and theirs[name].shape == own[name].shape}
    their_rest, own_rest = ([name for name in side if name not in pairs] for side in (theirs, own))
    if [theirs[name].shape for name in their_rest] == [own[name].shape for name in own_rest]:
        pairs |= zip(own_rest, their_rest, strict=True)
    return {
        name: theirs[source].clone()
        for name, source in pairs.items()
        if not own[name].equal(theirs[source].to(own[name]))
    }


def compare_files(
    files: Sequence[str], inputs: str | None, rtol: Any, atol: Any, **settings: Any
) -> Run:
    check_tolerances(rtol, atol)
    known = check_settings(
        **{name: settings[name] for name in settings.keys() & {"device", "seed", "backward"}}
    )
    sources = dict(zip(unique_names(files), map(Source.parse, files), strict=True))
    given = None if inputs is None else Source.parse(inputs)
    if given and not given.name:
        raise InputError(f"Write --inputs as {inputs}:function.")
    # Files in different folders may import different modules of the same name. And without forks,
    # only a separate process keeps one file's crash from ending the whole run.
    if len({source.path.parent for source in sources.values()}) > 1 or not system_can_fork():
        settings["apart"] = True
    setup = _Files(sources, given, known.device, known.seed, known.backward, rtol, atol)
    return api.measure(
        {"compare": setup}, grid(variant=list(sources)), compare="variant", **settings
    )
