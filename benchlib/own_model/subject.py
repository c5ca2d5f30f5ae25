"""A model and its inputs, as the user names them."""

import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from benchlib import models
from benchlib.copying import deep_copy
from benchlib.errors import InputError
from benchlib.files import expand_user
from benchlib.own_model.checkpoints import load_checkpoint
from benchlib.own_model.loading import as_input_error, resolve
from benchlib.own_model.steps import Inputs, tensors
from benchlib.timing.worker.devices import open_device

MAX_ELEMENTS = 10**9  # in one example; that is 4 GB, so more is most likely a typing mistake
# Random tokens lie below this. Every real vocabulary is larger.
_MAX_TOKEN = 100


class Subject:
    """Builds the model and its inputs in any process.

    Args:
        model: A torchvision name, "file.py:factory", "package.module:factory", or a class, a
            function or a module.
        inputs: A function of the batch size, named likewise. It gives a tensor, a tuple or a dict.
        shape, dtype: Without `inputs`: one example's, such as "3x224x224". The model is cast to a
            floating-point dtype other than float32.
        checkpoint: A state dict's file.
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
        if isinstance(model, str) and ":" not in model and not model.endswith(".py"):
            self.name = models.known_name(model)
            self._factory: Any = self.name
            shape = shape or ("3x299x299" if self.name == "inception_v3" else "3x224x224")
        else:
            self._factory = resolve(model) if isinstance(model, str) else model
            own_name = getattr(model, "__name__", type(model).__name__)
            self.name = Path(model).name if isinstance(model, str) else own_name
            if not callable(self._factory):
                raise InputError(f"The model must be a name, a class or a function, not {model!r}.")
        if inputs is None and shape is None:
            raise InputError("Give input_shape, such as 3,224,224, or a function as inputs.")
        self._inputs = resolve(inputs) if isinstance(inputs, str) else inputs
        self._shape = [int(side) for side in (shape or "1").split("x")]
        if math.prod(self._shape) > MAX_ELEMENTS:
            raise InputError(f"input_shape exceeds the limit of {MAX_ELEMENTS:,} values.")
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._checkpoint = checkpoint and expand_user(checkpoint).absolute()
        self._device = device
        self._tokens = 2
        self._modules: list[Any] = []
        self.parameters = self.weight_bytes = 0

    def build(self) -> nn.Module:
        if isinstance(self._factory, str):
            model = models.build(self._factory)
        elif isinstance(self._factory, nn.Module):
            model = deep_copy(self._factory)
        elif not isinstance(model := self._factory(), nn.Module):
            raise InputError(f"{self.name} gave a {type(model).__name__}, and no torch.nn.Module.")
        if self._checkpoint:
            load_checkpoint(model, self._checkpoint)
        if self._dtype.is_floating_point and self._dtype != torch.float32:
            model = model.to(self._dtype)
        return model.to(self._device)

    def inputs(self, batch: int) -> Inputs:
        if self._inputs is not None:
            made = self._inputs(batch)
        elif self._dtype.is_floating_point:
            made = torch.randn(batch, *self._shape, dtype=self._dtype)
        else:
            made = torch.randint(self._tokens, (batch, *self._shape), dtype=self._dtype)
        if isinstance(made, Mapping):
            return Inputs((), _moved(dict(made), self._device), batch)
        arguments = tuple(made) if isinstance(made, tuple | list) else (made,)
        return Inputs(_moved(arguments, self._device), {}, batch)

    def check(self, batch: int) -> None:
        """Calls the model once, so that a mistake stops the notebook early. Counts the weights."""
        open_device(self._device)
        with as_input_error(f"{self.name} can't be built"):
            model = self.build().eval()
        tables = [m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)]
        self._tokens = min([*tables, _MAX_TOKEN] if tables else [2])
        with as_input_error("The inputs can't be made"):
            inputs = self.inputs(batch)
        shapes = [f"{list(t.shape)} {t.dtype}" for t in tensors((inputs.args, inputs.keywords))]
        what = f"The input ({', '.join(shapes).replace('torch.', '')}) does not fit {self.name}"
        with as_input_error(what), torch.no_grad():
            output = inputs.call(model)
        if not tensors(output):
            raise InputError(f"{self.name} returns no tensor, alone or in a tuple, list or dict.")
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        self.weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        # Modules that are pickled with the benchmark are imported once, and not in every round.
        names = sorted({type(layer).__module__ for layer in model.modules()} - {"__main__"})
        self._modules = [sys.modules[name] for name in names if name in sys.modules]


def _moved(value: Any, device: str) -> Any:
    return tree_map_only(torch.Tensor, lambda t: t.to(device), value)
