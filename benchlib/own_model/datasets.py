"""Datasets for the training notebook. A DataLoader's workers can import them from here."""

import zlib
from typing import Any

from torch.utils.data import Dataset

from benchlib.machine.global_state import seed_everything


class SeededByIndex(Dataset[Any]):
    """Gives the same random augmentation in whichever process it runs."""

    def __init__(self, dataset: Dataset[Any]) -> None:
        self.dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        seed_everything(zlib.crc32(str(index).encode()))
        return self.dataset[index]
