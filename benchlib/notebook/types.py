"""Types for notebook parameters, which take values as papermill and YAML deliver them."""

import contextlib
import re
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field

from benchlib.errors import suggestion
from benchlib.spec.environments import parse_environments
from benchlib.spec.settings import no_bool

MAX_SIDE = 16_384  # one image of this size already takes 3 GiB


def _read_count(value: Any) -> Any:
    """Read "1e6" as a count."""
    if isinstance(value, str) and re.fullmatch(r"\s*\d+(\.\d+)?[eE]\+?\d{1,2}\s*", value):
        return float(value)
    return no_bool(value)


def _read_model_name(name: str) -> str:
    from benchlib.models import known_name  # it loads torchvision, which is slow

    return known_name(name)


def _read_image_size(value: Any) -> int | str:
    match = re.fullmatch(r"(\d{1,9})(?:\s*[x×*]\s*(\d{1,9}))?", str(value).strip().lower())
    sides = [int(side) for side in match.groups(default=match[1])] if match else []
    if not sides or not all(0 < side <= MAX_SIDE for side in sides):
        raise ValueError(f"Input should be a size such as 224 or 240x320, up to {MAX_SIDE}")
    height, width = sides
    return height if height == width else f"{height}x{width}"


def choice(*names: str) -> Any:
    """Return a parameter type that accepts one of these words, in any letter case."""
    by_lower = {name.lower().replace("-", "_"): name for name in names}

    def pick(value: Any) -> str:
        word = str(value).strip().lower().replace("-", "_")
        if word not in by_lower:
            raise ValueError(f"It is not one of the choices. {suggestion(word, names)}")
        return by_lower[word]

    return Annotated[str, BeforeValidator(pick)]


def shape_of(axes: int, or_more: bool = False) -> Any:
    """Return a parameter type for a shape with that many axes, such as 8x3x32x32 or 8,3,32,32."""

    def read(value: Any) -> str:
        sides = re.split(r"\s*[x×,;]\s*|\s+", str(value).strip("[](), ").lower())
        fits = len(sides) == axes or (or_more and len(sides) > axes)
        if not (fits and all(re.fullmatch(r"[1-9]\d{0,8}", side) for side in sides)):
            raise ValueError(f"Input should be a shape such as {'x'.join(['8'] * axes)}")
        return "x".join(sides)

    return Annotated[str, BeforeValidator(read)]


def _read_share(value: Any) -> Any:
    """Read "99%" as 0.99."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?%", value):
        return float(f"{value[:-1]}e-2")
    return no_bool(value)


def _read_percentile(value: Any) -> Any:
    return value.lower().removeprefix("p").removesuffix("%") if isinstance(value, str) else value


Percentile = Annotated[float, BeforeValidator(_read_percentile), Field(ge=50, le=99.9)]
"""A percentile from 50 to 99.9, such as 99 or "p99"."""
Share = Annotated[float, BeforeValidator(_read_share), Field(ge=0, le=1)]
"""A number from 0 to 1, which may be written as "5%"."""
Amount = Annotated[float, BeforeValidator(_read_share), Field(ge=0, allow_inf_nan=False)]
"""A number from 0 up, which may be written as "5%"."""
Count = Annotated[int, BeforeValidator(_read_count), Field(ge=1)]
"""A whole number from 1 up, which may be written as "1e6"."""
ModelName = Annotated[str, AfterValidator(_read_model_name)]
"""A model's name, as `models.known_name` takes it."""
ImageSize = Annotated[int | str, BeforeValidator(_read_image_size)]
"""An image size, such as 224 or "240x320", with the height first."""


def _read_percent(value: Any) -> Any:
    return value.removesuffix("%") if isinstance(value, str) else no_bool(value)


def _split_environments(value: Any) -> Any:
    """Split a string into environments at the commas outside quotes.

    An environment may contain spaces.
    """
    if not isinstance(value, str):
        return value
    if value.startswith("[") and value.endswith("]"):
        with contextlib.suppress(yaml.YAMLError):
            return yaml.safe_load(value)
    parts = re.findall(r"""(?:'[^']*'|"[^"]*"|[^,])+""", value)
    return [part.strip() for part in parts if part.strip()]


def _check_environments(entries: list[str]) -> list[str]:
    parse_environments(entries)
    return entries


class _Seconds(float):
    """Seconds that print with their unit, so that the command that repeats a run is valid input."""

    def __str__(self) -> str:
        return f"{float(self):g}s"


class _Bytes(int):
    """Bytes that print with their unit, so that the command that repeats a run is valid input."""

    def __str__(self) -> str:
        return f"{int(self)}B"


def _read_seconds(value: Any) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d*)?(?:e-?\d+)?)\s*(s|ms|[uµμ]s)", str(value).strip().lower())
    if not match:
        raise ValueError("Input should be a time with its unit, such as 50ms or 2s")
    return float(match[1]) * {"s": 1, "ms": 1e-3}.get(match[2], 1e-6)


def _require_size_unit(value: Any) -> Any:
    if not re.fullmatch(r"\d+(\.\d*)?\s*[kmgt]?i?b", str(value).strip().lower()):
        raise ValueError("Input should be a size with its unit, such as 500MB or 2GiB")
    return value


Duration = Annotated[float, BeforeValidator(_read_seconds), Field(gt=0), AfterValidator(_Seconds)]
"""A time with its unit, such as "50ms". It becomes seconds."""
Size = Annotated[ByteSize, BeforeValidator(_require_size_unit), AfterValidator(_Bytes)]
"""An amount of memory with its unit, such as "2GiB". It becomes bytes."""
Percent = Annotated[float, BeforeValidator(_read_percent), Field(ge=0, le=1e6)]
"""A percentage, such as 5 or "5%". Both become 5."""
Environments = Annotated[
    list[str], BeforeValidator(_split_environments), AfterValidator(_check_environments)
]
"""What `measure` takes as `environments`, separated by commas."""
