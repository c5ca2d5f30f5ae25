"""Parses and describes the options that decide how `generate` chooses its tokens."""

import contextlib
from collections.abc import Sequence
from typing import Any

import yaml

from benchlib.errors import InputError, suggestion
from benchlib.machine.libraries import require

_SET_BY_NEW_TOKENS = ("max_new_tokens", "min_new_tokens", "max_length", "min_length")
# Each option is mapped to the value at which it has no effect.
_SAMPLING_OPTIONS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_OTHER_OPTIONS = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "num_return_sequences": 1}


def read_decoding(entries: Sequence[str] | None) -> dict[str, Any]:
    """Turn entries such as "num_beams=4" into keyword arguments for `generate`."""
    known = require("transformers").GenerationConfig().to_dict()
    options = {}
    for entry in entries or ():
        name, _, text = entry.partition("=")
        if name in _SET_BY_NEW_TOKENS:
            raise InputError(f"decoding can't set {name}. Use the parameter new_tokens.")
        if name not in known:
            hint = suggestion(name, known, or_list=False)
            raise InputError(f"generate has no option {name!r}. {hint}".strip())
        try:
            options[name] = _read_value(text)
        except yaml.YAMLError:
            text = ""
        if not text:
            raise InputError(f"Write each entry of decoding like num_beams=4, and not {entry!r}.")
    return options


def _read_value(text: str) -> Any:
    value = yaml.safe_load(text)
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value)  # YAML reads a number such as 3e-4 as a string
    return value


def strategy_in_words(config: Any) -> str:
    """Describe the options that decide the generated text, such as "sampling (top_k 50)"."""
    words = "sampling" if config.do_sample else "greedy search"
    if (config.num_beams or 1) > 1:
        words = f"beam {'sampling' if config.do_sample else 'search'} with {config.num_beams} beams"
    options = (_SAMPLING_OPTIONS if config.do_sample else {}) | _OTHER_OPTIONS
    active = []
    for name, neutral in options.items():
        value = getattr(config, name, None)
        if value not in (None, neutral):
            active.append(f"{name} {value:g}")
    return f"{words} ({', '.join(active)})" if active else words


def cache_in_words(config: Any) -> str:
    """Describe the key-value cache. Return an empty string for the default cache."""
    if config.use_cache is False:
        return "no cache"
    kind = config.cache_implementation
    return "" if kind in (None, "dynamic") else f"the {kind} cache"
