"""Example inputs for a model of transformers, from its tokenizer, its processors or its config."""

import inspect
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from benchlib.errors import InputError
from benchlib.machine.libraries import require
from benchlib.models.hub import TransformersModel

_TOKENS = 64
_DECODER_TOKENS = 16
_TOKENS_PER_SENTENCE = 12
_AUDIO_SECONDS = 5
_PHOTO_SIZE = (480, 640)
# Real words give the activations their usual outliers, on which the error of int8 depends.
_SENTENCES = (
    "The cat sat quietly on the warm windowsill all afternoon.",
    "Interest rates rose again after the central bank met on Tuesday.",
    "How do I reset the password of my account?",
    "The film was far too long, and its ending made no sense.",
    "The train to Lyon leaves at half past nine.",
    "She repaired the bicycle with a borrowed wrench.",
    "Heavy rain is expected along the coast this weekend.",
    "We loved the food, and the waiters could not have been kinder.",
    "This recipe needs two eggs, some flour and a little patience.",
    "The server stopped answering shortly after the update.",
)

Keywords = dict[str, Any]


def example_inputs(source: TransformersModel, batch: int, shape: Sequence[int] | None) -> Keywords:
    """Return random keyword arguments for one call of the model.

    `shape` is that of one example: a number of tokens or of audio samples, or an image's shape.
    """
    model_class, config = source.model_class(), source.config()
    taken = inspect.signature(model_class.forward).parameters
    makers = {
        "input_ids": _texts,
        "pixel_values": _images,
        "input_values": _sounds,
        "input_features": _sounds,
    }
    # A generative model takes other kinds of input only if its prompt has placeholders for them.
    wanted = [model_class.main_input_name] if model_class.can_generate() else list(makers)
    made: Keywords = {}
    for name in wanted:
        if name in taken and name in makers:
            made |= makers[name](source, batch, shape)
            shape = None  # it describes only the first kind of input
    if not made:
        raise InputError(
            f"{source.title} takes no text, image or audio. Give a function as inputs."
        )
    if config.is_encoder_decoder and "decoder_input_ids" in taken:
        decoder = config.get_text_config(decoder=True).to_dict()
        if "vocab_size" in decoder:
            ids = torch.randint(decoder["vocab_size"], (batch, _DECODER_TOKENS))
            made["decoder_input_ids"] = ids
    return {name: value for name, value in made.items() if name in taken}


def _texts(source: TransformersModel, batch: int, shape: Sequence[int] | None) -> Keywords:
    """Return tokenized texts. The first has the full length, and the others may be padded."""
    config = source.config().get_text_config()
    if shape and len(shape) > 1:
        raise InputError(f"For {source.title}, input_shape is a number of tokens, such as 128.")
    limit = getattr(config, "max_position_embeddings", None) or _TOKENS
    length = shape[0] if shape else min(_TOKENS, limit)
    if (tokenizer := source.tokenizer()) is None:
        ids = torch.randint(config.vocab_size, (batch, length))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    most = 1 + length // _TOKENS_PER_SENTENCE
    counts = [length, *(random.randint(1, most) for _ in range(batch - 1))]  # of sentences
    texts = [" ".join(random.choices(_SENTENCES, k=count)) for count in counts]
    options = {"max_length": length, "padding": "max_length", "truncation": True}
    return dict(tokenizer(texts, return_tensors="pt", **options))


def _images(source: TransformersModel, batch: int, shape: Sequence[int] | None) -> Keywords:
    if not shape:
        try:
            processor = source.load_pretrained(require("transformers").AutoImageProcessor)
        except InputError:
            if not (shape := source.image_shape()):
                raise
        else:
            photos = [_blurred_noise() for _ in range(batch)]
            return dict(processor(photos, return_tensors="pt"))
    return {"pixel_values": torch.randn(batch, *shape)}


def _blurred_noise() -> Any:
    from PIL import Image

    colours = np.random.randint(256, size=(12, 16, 3), dtype="uint8")
    return Image.fromarray(colours).resize(_PHOTO_SIZE[::-1])


def _sounds(source: TransformersModel, batch: int, shape: Sequence[int] | None) -> Keywords:
    extractor = source.load_pretrained(require("transformers").AutoFeatureExtractor)
    rate = extractor.sampling_rate
    samples = shape[-1] if shape else _AUDIO_SECONDS * rate
    sounds = list(0.1 * np.random.randn(batch, samples).astype("float32"))
    return dict(extractor(sounds, sampling_rate=rate, return_tensors="pt"))
