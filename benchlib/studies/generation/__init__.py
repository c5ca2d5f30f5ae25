"""The study behind `notebooks/generation.ipynb`: what `model.generate` costs."""

from benchlib.studies.generation.agreement import Reference, same_logits
from benchlib.studies.generation.decoding import read_decoding
from benchlib.studies.generation.generator import Generator
from benchlib.studies.generation.language_model import LanguageModel

__all__ = ["Generator", "LanguageModel", "Reference", "read_decoding", "same_logits"]
