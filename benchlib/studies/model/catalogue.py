"""Defines the built-in changes to a model. The code that is run is the code that is printed."""

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from benchlib.studies.model import back_ends
from benchlib.studies.model.steps import LEARNING_RATE
from benchlib.studies.model.tracing import require_no_branch_on_values

# Changes of one kind exclude each other.
PRECISION, ENGINE, OPTIMIZER = "precision", "engine", "optimizer"


@dataclass(frozen=True)
class Step:
    """Code that uses `model` and `example_inputs`. In a built-in change, it is a format string."""

    code: str
    uses: Mapping[str, Any] = field(default_factory=dict)  # other names that the code needs
    is_one_off: bool = False  # if so, the step only writes files, which later rounds reuse


@dataclass(frozen=True)
class Change:
    steps: tuple[Step, ...]
    kind: str = ""
    excludes: tuple[str, ...] = ()
    device: str = ""  # if set, the change applies only on this kind of device
    mode: str = ""  # if set, the change applies only in this mode
    packages: tuple[str, ...] = ()
    require: Callable[[Any, Any], None] | None = None  # raises if the model is unsuitable
    hint: str = ""  # advice if a step fails. With it, the status is "unsupported", not "error"
    alters_model: bool = True  # False if it leaves `model` alone, so exported files stay valid


def _step(code: str, *uses: Any, is_one_off: bool = False) -> Step:
    return Step(code, {used.__name__: used for used in uses}, is_one_off)


def _setting(code: str, *uses: Any, **fields: Any) -> Change:
    return Change((_step(code, *uses),), alters_model=False, **fields)


def _autocast(dtype: str, **fields: Any) -> Change:
    code = f'model.forward = torch.autocast("{{device_type}}", torch.{dtype})(model.forward)'
    return Change((Step(code),), PRECISION, **fields)


def _optimizer(option: str) -> Change:
    code = f"optimizer = torch.optim.SGD(model.parameters(), lr={LEARNING_RATE}, {option}=True)"
    return _setting(code, kind=OPTIMIZER, mode="training")


def _in_place_of_model(code: str, *uses: Any) -> Step:
    return _step(f"model = like_model({code}, model, example_inputs)", back_ends.like_model, *uses)


def _load_onnx(file: str) -> Step:
    code = f'load_onnx("{file}", example_inputs, "{{device}}")'
    return _in_place_of_model(code, back_ends.load_onnx)


def own_change(name: str, function: Callable[..., Any]) -> Change:
    return Change((Step(f"model = {name}(model, example_inputs)", {name: function}),))


_EXPORT = _step(
    'export_to_onnx(model, example_inputs, "model.onnx")  # once',
    back_ends.export_to_onnx,
    is_one_off=True,
)
# ONNX Runtime can't read torchao's weights, so "int8 + onnxruntime" uses ONNX Runtime's quantizer.
INT8_IN_ONNXRUNTIME = (
    _EXPORT,
    _step(
        'quantize_onnx("model.onnx", "int8.onnx", signed={signed})  # once',
        back_ends.quantize_onnx,
        is_one_off=True,
    ),
    _load_onnx("int8.onnx"),
)

# Changes are applied in this order: BEFORE_OWN, the user's own changes, and AFTER_OWN.
BEFORE_OWN = {
    "threads": _setting("torch.set_num_threads({count})", device="cpu"),
    "allocator": _setting(
        "libc = ctypes.CDLL(None)  # keep freed memory, to avoid page faults in later calls\n"
        "libc.mallopt(-4, 0)  # M_MMAP_MAX\n"
        "libc.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD",
        ctypes,
        device="cpu",
    ),
    "cudnn_benchmark": _setting("torch.backends.cudnn.benchmark = True", device="cuda"),
    "tf32": _setting('torch.set_float32_matmul_precision("high")', kind=PRECISION, device="cuda"),
    "channels_last": Change((Step("model = model.to(memory_format=torch.channels_last)"),)),
    "bfloat16": _autocast("bfloat16"),
    # Training in float16 would also need its loss scaled.
    "float16": _autocast("float16", device="cuda", mode="inference"),
    "int8": Change(
        (_step("quantize_linear_layers(model)", back_ends.quantize_linear_layers),),
        PRECISION,
        mode="inference",
        packages=("torchao",),
        hint="Try: pip install --upgrade torchao",
    ),
    "fused_optimizer": _optimizer("fused"),
    "foreach_optimizer": _optimizer("foreach"),
}
AFTER_OWN = {
    "fuse": Change(
        (
            _step(
                'save_frozen(model, example_inputs, "frozen.pt")  # once',
                back_ends.save_frozen,
                is_one_off=True,
            ),
            _in_place_of_model('torch.jit.load("frozen.pt")'),
        ),
        ENGINE,
        excludes=("int8", "bfloat16", "float16"),
        mode="inference",
        require=require_no_branch_on_values,
        hint="Make torch.jit.trace(model, example_inputs) work, or try: -p changes compile",
    ),
    "onnxruntime": Change(
        (_EXPORT, _load_onnx("model.onnx")),
        ENGINE,
        excludes=("channels_last", "bfloat16", "float16", "tf32", "cudnn_benchmark", "cuda_graph"),
        mode="inference",
        packages=("onnx", "onnxruntime", "onnxscript"),
        hint=(
            "torch.export.draft_export(model, example_inputs) shows what to rewrite. For a missing "
            "operator, try: pip install --upgrade onnxscript onnxruntime"
        ),
    ),
    "compile": Change((Step("model = torch.compile(model{options})"),), ENGINE),
    "cuda_graph": Change(
        (
            _in_place_of_model(
                "capture_cuda_graph(model, example_inputs)", back_ends.capture_cuda_graph
            ),
        ),
        device="cuda",
        mode="inference",
        hint="Remove .item(), .cpu() and branches on values, or try: -p changes compile",
    ),
}
BUILT_IN = BEFORE_OWN | AFTER_OWN
# The user's functions must not shadow these names in a printed recipe.
VARIABLES = ("model", "example_inputs", "optimizer", "libc")
NAMES_IN_RECIPES = (*VARIABLES, "ctypes", *vars(back_ends))
