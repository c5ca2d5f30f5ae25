"""Models of timm and of transformers, from the Hugging Face hub or a folder."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchlib.errors import InputError, suggestion
from benchlib.machine.libraries import require
from benchlib.models.factories import as_input_error
from benchlib.models.sources import Source

TIMM = "timm/"


class TimmModel(Source):
    def check(self) -> None:
        timm = require("timm", self.title)
        if not timm.is_model(self._name_in_timm):
            hint = suggestion(self._name_in_timm, timm.list_models(), or_list=False)
            raise InputError(f"timm has no model {self._name_in_timm!r}. {hint}".strip())
        with as_input_error(f"{self.title} can't be found"):
            self.image_shape()  # this raises if timm does not know the weights after the dot

    def untrained(self) -> nn.Module:
        return require("timm").create_model(self._name_in_timm, pretrained=False)

    def image_shape(self) -> tuple[int, int, int] | None:
        config = require("timm").get_pretrained_cfg(self._name_in_timm)
        return tuple(config.input_size) if config else None

    def _load(self) -> nn.Module:
        timm = require("timm")
        has_weights = timm.is_model_pretrained(self._name_in_timm)
        with _from_the_hub(self.title):
            repository = None
            if has_weights:
                repository = timm.get_pretrained_cfg(self._name_in_timm).hf_hub_id
            if repository and _is_out_of_reach(repository):
                # This fails at once if the weights have not been downloaded before.
                hub = require("huggingface_hub")
                hub.hf_hub_download(repository, "model.safetensors", local_files_only=True)
            return timm.create_model(self._name_in_timm, pretrained=has_weights)

    @property
    def _name_in_timm(self) -> str:
        return self.name.removeprefix(TIMM)


class TransformersModel(Source):
    """A transformers model. Custom code that comes with the model is never run."""

    def config(self) -> Any:
        require("transformers", self.title)
        # A local config is not cached: it may have been edited, and needs no download.
        read = _read_config.__wrapped__ if Path(self.name).is_dir() else _read_config
        with _from_the_hub(self.title):
            return copy.deepcopy(read(self.name))

    def model_class(self) -> Any:
        """Return the class that the model was saved from, or else its architecture's base model."""
        transformers, config = require("transformers"), self.config()
        if config.model_type == "timm_wrapper":
            return transformers.TimmWrapperForImageClassification
        for name in config.architectures or ():
            if hasattr(transformers, name):
                return getattr(transformers, name)
        return transformers.MODEL_MAPPING[type(config)]

    def load(self, dtype: torch.dtype = torch.float32) -> nn.Module:
        """Load the trained model in `dtype`, whatever dtype it was saved in."""
        return self.load_pretrained(self.model_class(), dtype=dtype)

    def untrained(self) -> nn.Module:
        return self.model_class()(self.config())

    def image_shape(self) -> tuple[int, int, int] | None:
        config = self.config()
        config = getattr(config, "vision_config", config)
        if not (size := getattr(config, "image_size", None)):
            return None
        height, width = (size, size) if isinstance(size, int) else size
        return getattr(config, "num_channels", 3), height, width

    def tokenizer(self) -> Any:
        """Return the model's tokenizer, or None if it comes without one."""
        try:
            tokenizer = self.load_pretrained(require("transformers").AutoTokenizer)
        except InputError:
            return None
        # If the files are missing, transformers may build a tokenizer with only special tokens,
        # and perhaps one placeholder.
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None

    def load_pretrained(self, kind: Any, **options: Any) -> Any:
        """Load the model, or one of its processors, with the transformers class `kind`."""
        logging = require("transformers").logging
        had_progress_bar = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            with _from_the_hub(self.title):
                return kind.from_pretrained(self.name, **_loading_options(self.name), **options)
        finally:
            if had_progress_bar:
                logging.enable_progress_bar()


@functools.cache
def _read_config(name: str) -> Any:
    return require("transformers").AutoConfig.from_pretrained(name, **_loading_options(name))


def _loading_options(name: str) -> dict[str, bool]:
    is_local = Path(name).is_dir() or _is_out_of_reach(name)
    return {"trust_remote_code": False, "local_files_only": is_local}


def _is_out_of_reach(repository: str) -> bool:
    """Return whether the hub is unreachable, using a single request.

    A download would keep retrying for half a minute for each file.
    """
    hub = require("huggingface_hub")
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, "config.json"))
    except hub.errors.HfHubHTTPError:
        return False  # the hub has answered, and the download will tell what is wrong
    except Exception:
        return True
    return False


@contextlib.contextmanager
def _from_the_hub(title: str) -> Iterator[None]:
    """Turn the libraries' long loading errors into a one-line InputError."""
    with as_input_error(f"{title} can't be loaded"):
        try:
            yield
        except Exception as error:
            if message := _known_problem(error, title):
                raise InputError(message) from None
            raise


def _known_problem(error: BaseException, title: str) -> str | None:
    from huggingface_hub import errors

    if "trust_remote_code" in str(error):
        return (
            f"{title} needs code of its own, which benchlib does not run. "
            "If you trust it, load it in a function, and give that as file.py:function."
        )
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    answers = [cause for cause in causes if isinstance(cause, errors.HfHubHTTPError)]
    if any(answer.response.status_code in (401, 403, 404) for answer in answers):
        return (
            f"The Hugging Face hub has no model {title!r} that you may read. "
            "Check the name. If the model is private or gated, run: hf auth login"
        )
    if any(isinstance(cause, errors.LocalEntryNotFoundError) for cause in causes):
        return (
            f"The Hugging Face hub can't be reached, and {title} has not been downloaded before. "
            "Check the network, or give a folder that holds the model."
        )
    return None
