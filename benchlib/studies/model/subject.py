"""A model and its inputs, as the user names them."""

import functools
import math
import random
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from benchlib.errors import InputError
from benchlib.files import expand_user
from benchlib.machine.devices import open_device
from benchlib.machine.global_state import seed_everything
from benchlib.models.examples import example_inputs
from benchlib.models.factories import as_input_error, resolve
from benchlib.models.hub import TransformersModel
from benchlib.models.names import find_model
from benchlib.studies.model.batches import require_batch_sizes
from benchlib.studies.model.cache import Cache
from benchlib.studies.model.checkpoints import load_checkpoint
from benchlib.studies.model.steps import Inputs, tensors
from benchlib.values.contents import Contents

MAX_ELEMENTS = 10**9  # in one example; that is 4 GB, so more is most likely a typing mistake
# Random tokens lie below this. Every real vocabulary is larger.
_MAX_TOKEN = 100


class Subject:
    """Builds the model and its inputs in any process.

    Args:
        model: Anything that `find_model` accepts.
        inputs: A function of the batch size, or "file.py:function". It returns a tensor,
            a tuple or a dict.
        shape: The shape of one example, such as "3x224x224". It is used if there is no `inputs`.
        dtype: The example's dtype. If it is a float other than float32, the model is cast to it.
        checkpoint: The path of a saved state dict.
    """

    def __init__(
        self,
        model: Any,
        inputs: Any = None,
        shape: str | None = None,
        dtype: str = "float32",
        checkpoint: Path | None = None,
        device: str = "cpu",
    ) -> None:
        self._source = find_model(model)
        self.name = self._source.title
        self._inputs = resolve(inputs) if isinstance(inputs, str) else inputs
        self._shape = [int(side) for side in shape.split("x")] if shape else None
        if not isinstance(self._source, TransformersModel):
            self._shape = self._shape or list(self._source.image_shape() or ())
            if inputs is None and not self._shape:
                raise InputError("Give input_shape, such as 3,224,224, or a function as inputs.")
        if math.prod(self._shape or ()) > MAX_ELEMENTS:
            raise InputError(f"input_shape exceeds the limit of {MAX_ELEMENTS:,} values.")
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._checkpoint = expand_user(checkpoint).absolute() if checkpoint else None
        self.device = device
        self._tokens = 2  # random integer inputs lie below this
        self._python_modules: list[Any] = []
        self._cache: Cache | None = None
        self._seed = 0
        self.convolution_share = 0.0  # the filters' share of all weights other than embeddings
        self.parameters = self.weight_bytes = 0
        self.logits: int | None = None  # the position of the logits among the output's tensors

    def load_once(self, seed: int = 0) -> None:
        """Make the factory and `inputs` run only once. Each later set-up gets a saved copy."""
        self._cache, self._seed = Cache(), seed

    def build(self) -> nn.Module:
        return self._once("model", self._make_model).to(self.device)

    def inputs(self, batch: int) -> Inputs:
        return self._as_inputs(self._once(batch, lambda: self._draw(batch)), batch)

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        """Return `make()`, or after `load_once` a copy of its first result for this key."""
        if self._cache is None:
            return make()
        return self._cache.get(key, lambda: _seeded(self._seed, make))

    def _make_model(self) -> nn.Module:
        model = self._source.load(self._dtype if self._dtype.is_floating_point else torch.float32)
        if self._checkpoint:
            load_checkpoint(model, self._checkpoint)
        return model

    def _draw(self, batch: int) -> tuple[Any, ...] | dict[str, Any]:
        if self._inputs is not None:
            made = self._inputs(batch)
        elif isinstance(self._source, TransformersModel):
            made = example_inputs(self._source, batch, self._shape)
            made = tree_map_only(torch.Tensor, self._with_own_dtype, made)
        elif self._dtype.is_floating_point:
            made = torch.randn(batch, *self._shape or (), dtype=self._dtype)
        else:
            made = torch.randint(self._tokens, (batch, *(self._shape or ())), dtype=self._dtype)
        if isinstance(made, Mapping):
            return dict(made)
        return tuple(made) if isinstance(made, tuple | list) else (made,)

    def _with_own_dtype(self, tensor: torch.Tensor) -> torch.Tensor:
        is_cast = tensor.is_floating_point() and self._dtype.is_floating_point
        return tensor.to(self._dtype) if is_cast else tensor

    def _as_inputs(self, drawn: Any, batch: int) -> Inputs:
        moved = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), drawn)
        return Inputs((), moved, batch) if isinstance(moved, dict) else Inputs(moved, {}, batch)

    def _second_draw(self, batch: int) -> Any:
        return self._once(
            (batch, "second"), lambda: _seeded(self._seed + 1, lambda: self._draw(batch))
        )

    def other_inputs(self, batch: int) -> Inputs | None:
        """Return inputs with the same shapes and different values, or None if there are none.

        They are a new draw if that differs, and otherwise the same values in another order.
        """
        first = self.inputs(batch).example
        by_example, within_example = (
            tree_map_only(torch.Tensor, functools.partial(_rolled, axis=axis), first)
            for axis in (0, -1)
        )
        shapes = [tensor.shape for tensor in tensors(first)]
        for other in (self._second_draw(batch), by_example, within_example):
            if [tensor.shape for tensor in tensors(other)] == shapes and _differ(first, other):
                return self._as_inputs(other, batch)
        return None

    def inputs_in_words(self, batch: int) -> str:
        if self._inputs is None:
            has_text = (
                isinstance(self._source, TransformersModel)
                and "input_ids" in self.inputs(batch).keywords
                and self._source.tokenizer() is not None
            )
            return "example texts" if has_text else "random inputs"
        is_random = _differ(self.inputs(batch).example, self._second_draw(batch))
        return "inputs that your function draws at random" if is_random else "your inputs"

    def check(self, *batches: int) -> None:
        """Call the model once, so that mistakes stop the notebook early, and count its weights."""
        open_device(self.device)
        with as_input_error(f"{self.name} can't be built"):
            model = self.build().eval()
        embeddings = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
        if embeddings:
            self._tokens = min(_MAX_TOKEN, *(layer.num_embeddings for layer in embeddings))
        with as_input_error("The inputs can't be made"):
            inputs = self.inputs(min(batches))
            if self._inputs is not None:
                require_batch_sizes(
                    lambda batch: self._once(batch, lambda: self._draw(batch)), batches
                )
        shapes = [f"{list(t.shape)} {t.dtype}" for t in tensors((inputs.args, inputs.keywords))]
        what = f"The input ({', '.join(shapes).replace('torch.', '')}) does not fit {self.name}"
        with as_input_error(what), torch.no_grad():
            output = inputs.call(model)
        if not tensors(output):
            raise InputError(
                f"{self.name} must return a tensor, or a tuple, list or dict that holds one."
            )
        self.logits = _position_of_logits(output)
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        self.weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        embeddings_size = sum(layer.weight.numel() for layer in embeddings)
        filters_size = sum(weight.numel() for weight in model.parameters() if weight.dim() > 2)
        self.convolution_share = filters_size / max(1, self.parameters - embeddings_size)
        # A new process imports these when it unpickles this object, instead of in every round.
        names = sorted({type(layer).__module__ for layer in model.modules()} - {"__main__"})
        self._python_modules = [sys.modules[name] for name in names if name in sys.modules]


def _position_of_logits(output: Any) -> int | None:
    """Return the index of the logits among the output's tensors, or None if there are none.

    The logits are the entry "logits" or the only output, with a row for each example or token.
    """
    scores: Any = output.get("logits") if isinstance(output, Mapping) else output
    is_table = torch.is_tensor(scores) and scores.dim() in (2, 3) and scores.shape[-1] > 1
    if not (is_table and scores.is_floating_point()):
        return None
    return next(index for index, tensor in enumerate(tensors(output)) if tensor is scores)


def _seeded(seed: int, make: Callable[[], Any]) -> Any:
    """Call `make` with that seed, and then restore the random number generators.

    Later set-ups read the cache instead of calling `make`, and must see the same random state.
    """
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed_everything(seed)
    try:
        return make()
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _rolled(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    return tensor.roll(1, axis) if tensor.dim() and tensor.layout == torch.strided else tensor


def _differ(some: Any, others: Any) -> bool:
    return not Contents(tensors(_on_cpu(some))).equals(Contents(tensors(_on_cpu(others))))


def _on_cpu(value: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, value)
