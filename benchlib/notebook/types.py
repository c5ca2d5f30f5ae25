"""Types for notebook parameters, which take values as papermill and YAML deliver them."""

import contextlib
import re
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field

from benchlib.spec.environments import named_environments
from benchlib.spec.errors import suggestion
from benchlib.spec.settings import no_bool

MAX_SIDE = 16_384


def _whole(value: Any) -> Any:
    """Lets "1e6" be a count."""
    if isinstance(value, str) and re.fullmatch(r"\s*\d+(\.\d+)?[eE]\+?\d{1,2}\s*", value):
        return float(value)
    return no_bool(value)


def _model_name(name: str) -> str:
    from benchlib.models import known_name

    return known_name(name)


def _image_size(value: Any) -> int | str:
    found = re.fullmatch(r"(\d{1,9})(?:\s*[x×*]\s*(\d{1,9}))?", str(value).strip().lower())
    if not found or not all(0 < int(side) <= MAX_SIDE for side in found.groups(found[1])):
        raise ValueError(f"Input should be a size such as 224 or 240x320, up to {MAX_SIDE}")
    height, width = map(int, found.groups(found[1]))
    return height if height == width else f"{height}x{width}"


def choice(*names: str) -> Any:
    """The type of one of these words, in any letter case."""
    by_lower = {name.lower(): name for name in names}

    def pick(value: Any) -> str:
        if (word := str(value).strip().lower().replace("-", "_")) not in by_lower:
            raise ValueError(f"It is no known choice. {suggestion(word, names)}")
        return by_lower[word]

    return Annotated[str, BeforeValidator(pick)]


def shape_of(axes: int, or_more: bool = False) -> Any:
    """The type of a shape with that many axes, written as 8x3x32x32 or 8,3,32,32."""

    def read(value: Any) -> str:
        sides = re.split(r"\s*[x×,;]\s*|\s+", str(value).strip("[](), ").lower())
        fits = len(sides) == axes or (or_more and len(sides) > axes)
        if not (fits and all(re.fullmatch(r"[1-9]\d{0,8}", side) for side in sides)):
            raise ValueError(f"Input should be a shape such as {'x'.join(['8'] * axes)}")
        return "x".join(sides)

    return Annotated[str, BeforeValidator(read)]


def _fraction(value: Any) -> Any:
    """Lets "99%" be 0.99."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?%", value):
        return float(f"{value[:-1]}e-2")
    return no_bool(value)


Share = Annotated[float, BeforeValidator(_fraction), Field(ge=0, le=1)]
Count = Annotated[int, BeforeValidator(_whole), Field(ge=1)]
ModelName = Annotated[str, AfterValidator(_model_name)]
ImageSize = Annotated[int | str, BeforeValidator(_image_size)]


def _percent(value: Any) -> Any:
    return value.removesuffix("%") if isinstance(value, str) else no_bool(value)


def _entries(value: Any) -> Any:
    """Only commas outside quotes part them, since an entry may hold blanks."""
    if not isinstance(value, str):
        return value
    if value[:1] + value[-1:] == "[]":
        with contextlib.suppress(yaml.YAMLError):
            return yaml.safe_load(value)
    parts = re.findall(r"""(?:'[^']*'|"[^"]*"|[^,])+""", value)
    return [part.strip() for part in parts if part.strip()]


def _usable(entries: list[str]) -> list[str]:
    named_environments(entries)
    return entries


class _Seconds(float):
    """Keeps its unit in the command that repeats a run, and passes the check a second time."""

    def __str__(self) -> str:
        return f"{float(self):g}s"


class _Bytes(int):
    def __str__(self) -> str:
        return f"{int(self)}B"


def _seconds(value: Any) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d*)?(?:e-?\d+)?)\s*(s|ms|[uµμ]s)", str(value).strip().lower())
    if not found:
        raise ValueError("Input should be a time with its unit, such as 50ms or 2s")
    return float(found[1]) * {"s": 1, "ms": 1e-3}.get(found[2], 1e-6)


def _with_unit(value: Any) -> Any:
    if not re.fullmatch(r"\d+(\.\d*)?\s*[kmgt]?i?b", str(value).strip().lower()):
        raise ValueError("Input should be a size with its unit, such as 500MB or 2GiB")
    return value


Duration = Annotated[float, BeforeValidator(_seconds), Field(gt=0), AfterValidator(_Seconds)]
Size = Annotated[ByteSize, BeforeValidator(_with_unit), AfterValidator(_Bytes)]
Percent = Annotated[float, BeforeValidator(_percent), Field(ge=0, le=1e6)]
Environments = Annotated[list[str], BeforeValidator(_entries), AfterValidator(_usable)]
