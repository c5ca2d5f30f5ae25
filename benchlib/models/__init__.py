"""Models by name, and inference and training steps that time correctly."""

from benchlib.models.classifiers import CLASSES as CLASSES
from benchlib.models.classifiers import build, find_classifiers, images
from benchlib.models.names import known_name
from benchlib.models.steps import classification_loss, inference, training

__all__ = [
    "build",
    "classification_loss",
    "find_classifiers",
    "images",
    "inference",
    "known_name",
    "training",
]
