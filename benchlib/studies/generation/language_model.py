"""Loads a language model for the `generation` notebook, and draws prompts for it."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from benchlib.copying import deep_copy
from benchlib.errors import InputError
from benchlib.machine.libraries import require
from benchlib.models.factories import as_input_error
from benchlib.models.hub import TransformersModel
from benchlib.models.names import find_model
from benchlib.models.sources import Factory, Source


class Prompts(NamedTuple):
    input_ids: torch.Tensor
    attention_mask: torch.Tensor

    def to(self, device: str | torch.device) -> "Prompts":
        return Prompts(self.input_ids.to(device), self.attention_mask.to(device))


class LanguageModel:
    """Loads the model once, on the CPU.

    Args:
        model: Anything that `find_model` accepts, or None for a small model with random weights.
            A factory may also return the model and its tokenizer.
        dtype: The name of the weights' type.
        texts: Real prompts. Without them, prompts are random tokens.
    """

    def __init__(self, model: Any, dtype: str, texts: Sequence[str] | None = None) -> None:
        require("transformers")
        source = find_model(_small_llama if model is None else model)
        self.name = "a small Llama with random weights" if model is None else source.title
        with as_input_error(f"{self.name} can't be loaded"):
            self.network, tokenizer = _load(source, getattr(torch, dtype), bool(texts))
            if callable(model):
                # The factory may return the user's own object, which must not be changed.
                self.network = deep_copy(self.network)
            if isinstance(source, Factory):
                self.network.to(getattr(torch, dtype))
            self.network.eval().requires_grad_(False)
            self._vocabulary_size = self.network.get_input_embeddings().num_embeddings
        # These settings could end some calls early, and the variants would then do unequal work.
        settings = self.network.generation_config
        settings.stop_strings = settings.max_time = settings.max_length = None
        if settings.pad_token_id is None:
            settings.pad_token_id = 0  # otherwise `generate` logs a warning on every call
        if texts and tokenizer is None:
            raise InputError("A file of prompts needs a model that comes with its tokenizer.")
        self._real_prompts: list[list[int]] = tokenizer(list(texts))["input_ids"] if texts else []

    @property
    def has_encoder(self) -> bool:
        return bool(self.network.config.is_encoder_decoder)

    def on(self, device: str) -> Any:
        """Return a copy of the model on the device. On the CPU, the copy shares the weights.

        A copy is needed because `generate` stores state on the model.
        """
        return copy.copy(self.network) if device == "cpu" else self.copy_on(device)

    def copy_on(self, device: str) -> Any:
        """Return a copy of the model with its own weights, which may be changed."""
        return deep_copy(self.network).to(device)

    def require_room(self, lengths: Sequence[int], new_tokens: int) -> None:
        """Raise InputError if the prompts and new tokens exceed the model's maximum length."""
        if new_tokens < 2:
            raise InputError(
                "new_tokens must be at least 2, since the first token is timed separately."
            )
        longest = max(map(len, self._real_prompts)) if self._real_prompts else max(lengths)
        # With an encoder, the prompt and the output have separate positions, and the output begins
        # with a start token.
        needed = max(longest, new_tokens + 1) if self.has_encoder else longest + new_tokens
        limit = getattr(self.network.config, "max_position_embeddings", None)
        if limit and needed > limit:
            raise InputError(
                f"A prompt of {longest:,} tokens and {new_tokens:,} new ones exceed the "
                f"{limit:,} positions of {self.name}."
            )

    def draw_prompts(self, length: Any, batch: int) -> Prompts:
        """Return a random batch of prompts.

        `length` applies only to random tokens. Real prompts are padded to the longest in the batch.
        """
        if not self._real_prompts:
            ids = torch.randint(self._vocabulary_size, (batch, length))
            return Prompts(ids, torch.ones_like(ids))
        chosen = torch.randint(len(self._real_prompts), (batch,)).tolist()
        rows = [self._real_prompts[index] for index in chosen]
        ids = torch.zeros(batch, max(map(len, rows)), dtype=torch.long)
        mask = torch.zeros_like(ids)
        for index, row in enumerate(rows):
            # Without an encoder, pad on the left, so the new tokens directly follow the prompt.
            used = slice(len(row)) if self.has_encoder else slice(ids.shape[1] - len(row), None)
            ids[index, used] = torch.tensor(row)
            mask[index, used] = 1
        return Prompts(ids, mask)

    def step_bytes(self) -> int:
        """Return the bytes of weights that one decoding step reads.

        Embedding tables are left out, because a step reads only one row of each. In a mixture of
        experts, only the experts that one token uses are counted.
        """
        network = self.network
        decoder = network.get_decoder() if self.has_encoder else network
        tables = {each.weight for each in decoder.modules() if isinstance(each, torch.nn.Embedding)}
        used_experts = getattr(network.config.get_text_config(), "num_experts_per_tok", None)
        sizes = {}
        for name, weight in decoder.named_parameters():
            if used_experts and ".experts." in name and weight.ndim == 3:  # a stack of experts
                sizes[weight] = weight.nbytes * used_experts // len(weight)
            elif weight not in tables:
                sizes[weight] = weight.nbytes
        if (head := network.get_output_embeddings()) is not None:
            sizes[head.weight] = head.weight.nbytes
        return sum(sizes.values())


def _small_llama() -> Any:
    transformers = require("transformers")
    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=4096, num_hidden_layers=3, **sizes)
    return transformers.LlamaForCausalLM(config)


def _load(source: Source, dtype: torch.dtype, needs_tokenizer: bool) -> tuple[Any, Any]:
    """Return the model and its tokenizer, which may be None."""
    network = tokenizer = None
    if isinstance(source, TransformersModel):
        network = source.load_pretrained(_generating_class(source), dtype=dtype)
        tokenizer = source.tokenizer() if needs_tokenizer else None
    elif isinstance(source, Factory):
        made = source.make()
        network, tokenizer = made if isinstance(made, tuple) else (made, None)
    if not hasattr(network, "generate"):
        raise InputError(f"{source.title} is not a transformers model that generates text.")
    return network, tokenizer


def _generating_class(source: TransformersModel) -> Any:
    """Return the transformers class that generates text with this checkpoint.

    Many encoder and encoder-decoder checkpoints also load as a decoder alone, which would time a
    different model.
    """
    transformers, config = require("transformers"), source.config()
    kind = type(config)
    if config.is_encoder_decoder:
        if kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForSeq2SeqLM
    elif kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        may_be_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if not may_be_encoder or getattr(config, "is_decoder", False):
            return transformers.AutoModelForCausalLM
    raise InputError(
        f"{source.title} does not generate text from text. Use notebooks/model.ipynb for it."
    )
