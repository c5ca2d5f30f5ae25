"""The changes that a notebook offers: its own, the built-in ones, and the user's functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from benchlib.studies.model import catalogue
from benchlib.studies.model.cache import Cache
from benchlib.studies.model.catalogue import Change, Step
from benchlib.studies.model.changes import (
    ALL,
    UNCHANGED,
    Recipe,
    add_own_change,
    read_name,
    refuse_slow_int8,
)

if TYPE_CHECKING:
    from benchlib.report.sections import Section


class ChangeSet:
    """The changes to try in a notebook.

    `names` lists those that the user has selected. The methods also take combinations: "a + b".

    Args:
        wanted: The notebook's parameter: "all", names, functions `(model, example_inputs)` that
            return the model, or "file.py:function".
        offered: The notebook's own changes by name: code that modifies `model`, or such a function.
        built_in: The names of the built-in changes to offer as well.
    """

    def __init__(
        self,
        wanted: Sequence[Any] | None,
        offered: Mapping[str, str | Callable[..., Any]],
        built_in: Sequence[str] = (),
        device: str = "cpu",
        mode: str = "inference",
    ) -> None:
        self._own = {
            name: catalogue.own_change(name, how) if callable(how) else Change((Step(how),))
            for name, how in offered.items()
        }
        self._mode, self._device, self._cache = mode, device, Cache()
        known = [*offered, *built_in]
        names = []
        self._named: set[str] = set()  # those asked for by name, and not through "all"
        for change in wanted or ():
            name = read_name(change, known)
            if name is None:
                names.append(add_own_change(change, self._own))
            elif name == ALL:
                names += known
            else:
                names.append(name)
                self._named.add(name)
        self.names = list(dict.fromkeys(names))

    def apply(self, name: str, model: Any, example_inputs: Any, **more: Any) -> dict[str, Any]:
        """Run a change's code on these variables, and return all variables afterwards."""
        if "int8" not in self._named:
            refuse_slow_int8(name, self._device)
        return self._recipe(name).apply(model, example_inputs, self._cache, **more).variables

    def recipe(self, name: str, *first_lines: str) -> "Section":
        """Return a report section with the change's code, for the user to paste."""
        from benchlib.report import sections  # imports pandas, which workers must not load

        lines = list(filter(None, first_lines))
        code = "\n".join(lines) if name == UNCHANGED else self._recipe(name).code(*lines)
        return sections.Section(sections.recipe(code), code)

    def _recipe(self, name: str) -> Recipe:
        return Recipe(name, self._mode, self._device, self._own)
