"""Finds a model by its name, in the same way for all notebooks."""

import difflib
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from benchlib.errors import InputError
from benchlib.files import expand_user
from benchlib.machine.libraries import require
from benchlib.models.factories import resolve
from benchlib.models.hub import TIMM, TimmModel, TransformersModel
from benchlib.models.sources import Factory, Source, TorchvisionModel, torchvision_names

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# A name this similar to one of torchvision's is a typing mistake, and the hub is not asked.
_SIMILARITY_OF_A_TYPO = 0.8


def known_name(name: str) -> str:
    """Check a model's name, and return its usual spelling: "ResNet-50" gives "resnet50".

    The name may be a torchvision classifier, a model on the Hugging Face hub such as
    "timm/resnet18.a1_in1k", a folder, "file.py:factory" or "package.module:factory".
    """
    return find_model(name).name


def find_model(model: Any) -> Source:
    """Return the source for a name that `known_name` accepts, or a function, class or module."""
    if not isinstance(model, str | os.PathLike):
        name = getattr(model, "__name__", type(model).__name__)
        return _factory(name, name, model)
    text = os.fspath(model).strip()
    if known := _torchvision_name(text):
        return TorchvisionModel(known, known)
    if text and os.path.isdir(folder := expand_user(text)):  # noqa: PTH112  (is_dir may raise)
        return _folder(folder.absolute())
    if text.lower().endswith(".py") or re.search(r":[^/\\]*$", text):
        return _factory(text, Path(text).name, resolve(text))
    if os.path.isfile(expand_user(text)):  # noqa: PTH113
        raise InputError(
            f"{text} is a file, and benchlib can't build a model from it. "
            "Give a function that builds the model, as file.py:function."
        )
    if not _HUB_NAME.fullmatch(text):
        raise InputError(f"There is no folder {text!r}, and it is not a valid model name.")
    return _on_the_hub(text if "/" in text else _full_name(text))


def _factory(name: str, title: str, value: Any) -> Factory:
    if not callable(value):
        raise InputError(f"The model must be a name, a class or a function, not {value!r:.60}.")
    return Factory(name, title, value)


def _torchvision_name(text: str) -> str | None:
    def letters(name: str) -> str:
        return re.sub(r"[\s_.-]", "", name.lower())

    return next((name for name in torchvision_names() if letters(name) == letters(text)), None)


def _folder(folder: Path) -> Source:
    if not (folder / "config.json").is_file():
        raise InputError(f"The folder {folder} has no config.json. Save it with save_pretrained.")
    source = TransformersModel(str(folder), folder.resolve().name)
    source.config()
    return source


def _full_name(text: str) -> str:
    """Complete a name that has no owner. It may be timm's, or an old hub name such as gpt2."""
    if importlib.util.find_spec("timm") and require("timm").is_model(text):
        return TIMM + text
    close = difflib.get_close_matches(text.lower(), torchvision_names(), 1, _SIMILARITY_OF_A_TYPO)
    if close:
        raise InputError(
            f"torchvision has no classifier {text!r}. Did you mean {close[0]!r}? "
            f"If it is a model of timm, write {TIMM}{text}."
        )
    return text


def _on_the_hub(name: str) -> Source:
    if name.startswith(TIMM):
        timm_model = TimmModel(name, name)
        timm_model.check()
        return timm_model
    source = TransformersModel(name, name)
    source.config()
    return source
