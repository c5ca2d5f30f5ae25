"""Loads the code and the data that the caller has sent."""

import functools
import linecache
import pickle
import sys
from collections.abc import Mapping
from typing import NamedTuple

from benchlib.timing.spec.failures import NotRebuilt
from benchlib.timing.spec.job import Job, Task
from benchlib.timing.spec.workload import Check, Setup
from benchlib.timing.transfer.data_file import DataFile


class UserCode(NamedTuple):
    setup: Setup  # with the case's arguments bound
    own_check: Check | None


class UserCodeLoader:
    def __init__(self, job: Job) -> None:
        self.data = DataFile(job.data)
        self.shares_data = False
        self._code = job.code
        self._added_to_main: list[str] = []

    def load(self, task: Task) -> UserCode:
        """The code is unpickled again for each case, so that variants share no objects."""
        with self._code.open("rb") as file:
            sources: Mapping[str, list[str]] = pickle.load(file)
            for name, lines in sources.items():
                linecache.cache[name] = (0, None, lines, name)
            try:
                code, arguments = self.data.load([file.read(), task.arguments], self.shares_data)
            except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
                raise NotRebuilt(f"{type(error).__name__}: {error}") from error
        _, setups, own_check, function_from_main = code
        # torch.compile may look up a function's globals in the module that the function names.
        main, carried = vars(sys.modules["__main__"]), function_from_main.__globals__
        for name in carried.keys() - main.keys():
            main[name] = carried[name]
            self._added_to_main.append(name)
        return UserCode(functools.partial(setups[task.benchmark], **arguments), own_check)

    def forget(self) -> None:
        """Lets go of all that it has loaded."""
        self.data.forget()
        self.shares_data = False
        while self._added_to_main:
            vars(sys.modules["__main__"]).pop(self._added_to_main.pop(), None)
