"""Reads torch's process-wide modes and switches, and sets them again in another process."""

import contextlib
import copy
import functools
import importlib
import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._config_module import ConfigModule

Flags = dict[str, Any]


class _Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _backend_switch(path: str) -> _Switch:
    owner, _, name = f"backends.{path}".rpartition(".")
    return _Switch(
        lambda: operator.attrgetter(path)(torch.backends),
        lambda value: setattr(operator.attrgetter(owner)(torch), name, value),
    )


def _split_k_switch(kind: str) -> _Switch:
    """Return a split-K switch. torch sets it only as a pair with the reduced-precision switch."""
    matmul, name = torch.backends.cuda.matmul, f"allow_{kind}_reduced_precision_reduction"
    return _Switch(
        lambda: getattr(matmul, f"{name}_split_k"),
        lambda value: setattr(matmul, name, (getattr(matmul, name), value)),
    )


def _attention_switch(kind: str) -> _Switch:
    return _Switch(
        lambda: getattr(torch.backends.cuda, f"{kind}_sdp_enabled")(),
        lambda value: getattr(torch.backends.cuda, f"enable_{kind}_sdp")(value),
    )


def _autocast_switch(device: str) -> _Switch:
    """Return a switch for autocast on one kind of device.

    Its value is the name of the dtype, or None while autocast is off.
    """

    def read() -> str | None:
        is_on = torch.is_autocast_enabled(device)
        return _dtype_name(torch.get_autocast_dtype(device)) if is_on else None

    def write(dtype: str | None) -> None:
        torch.set_autocast_enabled(device, dtype is not None)
        if dtype is not None:
            torch.set_autocast_dtype(device, getattr(torch, dtype))

    return _Switch(read, write)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


_entered_modes = contextlib.ExitStack()  # inference mode ends as soon as its guard is freed


def _set_default_device(name: str) -> None:
    # For "cpu" too, torch would install a function mode, which slows down every later operator.
    torch.set_default_device(None if name == "cpu" else name)


def _set_deterministic(value: bool | str) -> None:
    torch.use_deterministic_algorithms(bool(value), warn_only=value == "warn only")


def _deterministic() -> bool | str:
    is_on = torch.are_deterministic_algorithms_enabled()
    return "warn only" if is_on and torch.is_deterministic_algorithms_warn_only_enabled() else is_on


# The modes that a caller enters with `with`. Inference mode is first, because it also sets `grad`.
_MODES = {
    "inference_mode": _Switch(
        torch.is_inference_mode_enabled,
        lambda is_on: _entered_modes.enter_context(torch.inference_mode(is_on)),
    ),
    "grad": _Switch(torch.is_grad_enabled, torch.set_grad_enabled),
    **{f"autocast.{device}": _autocast_switch(device) for device in ("cpu", "cuda", "mps")},
    "autocast.cache": _Switch(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    "anomaly_mode": _Switch(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
}

# A run records these whatever their values, and any other switch only if it has been changed.
_COMMON_SWITCHES = {
    "grad": _MODES["grad"],
    "default_dtype": _Switch(
        lambda: _dtype_name(torch.get_default_dtype()),
        lambda name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "default_device": _Switch(lambda: str(torch.get_default_device()), _set_default_device),
    "deterministic": _Switch(_deterministic, _set_deterministic),
    "float32_matmul_precision": _Switch(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    ),
    "nnpack.enabled": _Switch(torch._C._get_nnpack_enabled, torch._C._set_nnpack_enabled),
    **{
        path: _backend_switch(path)
        for path in (
            *("mkldnn.enabled", "cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic"),
            *("cudnn.allow_tf32", "cuda.matmul.fp32_precision", "cudnn.conv.fp32_precision"),
            "cuda.matmul.allow_fp16_reduced_precision_reduction",
            "cuda.matmul.allow_bf16_reduced_precision_reduction",
        )
    },
    **{
        f"attention.{kind}": _attention_switch(kind)
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
}

_RARE_SWITCHES = {
    "mha.fastpath": _Switch(
        torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled
    ),
    # torch has no getter for this, so it is read by computing a denormal number.
    "flush_denormal": _Switch(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "jit.onednn_fusion": _Switch(  # it is deprecated, so it is looked up late
        lambda: torch.jit.onednn_fusion_enabled(), lambda on: torch.jit.enable_onednn_fusion(on)
    ),
    **{f"cuda.matmul.{kind}_split_k": _split_k_switch(kind) for kind in ("fp16", "bf16")},
    "sparse.check_invariants": _Switch(
        torch._C._check_sparse_tensor_invariants, torch._C._set_check_sparse_tensor_invariants
    ),
    **{
        path: _backend_switch(path)
        for path in (
            *(f"mkldnn.{kind}.fp32_precision" for kind in ("matmul", "conv", "rnn")),
            *("cudnn.rnn.fp32_precision", "quantized.engine", "cudnn.benchmark_limit"),
            *("opt_einsum.enabled", "opt_einsum.strategy"),
        )
    },
}

# These pairs of `torch._C._get_*` and `_set_*` are listed above already, or are not switches.
_NOT_ENUMERATED = (
    *("cublas_allow_tf32", "cublas_allow_bf16_reduced_precision_reduction", "cudnn_allow_tf32"),
    *("cublas_allow_fp16_reduced_precision_reduction", "cudnn_benchmark", "cudnn_deterministic"),
    *("cudnn_enabled", "deterministic_algorithms", "float32_matmul_precision", "mkldnn_enabled"),
    *("nnpack_enabled", "qengine", "thread_name", "torch_function_state", "tracing_state"),
    "graph_exec_group",
)
# These pairs implement documented settings. torch may set any other pair for itself, once, and that
# must not be undone. An example is the order of the attention kernels on an H100.
_DOCUMENTED_PAIRS = (
    *("blas_preferred_backend", "linalg_preferred_backend", "cublas_allow_fp16_accumulation"),
    *("math_sdp_allow_fp16_bf16_reduction", "deterministic_fill_uninitialized_memory"),
    *("mkldnn_deterministic", "onednn_allow_tf32", "cudnn_depthwise_kernel", "miopen_immediate"),
    *("cublaslt_prefer_grouped_gemm", "graph_executor_optimize", "warnAlways"),
)
# torch.compile sets this one for itself.
_IGNORED_CONFIG = "torch._functorch.config:fake_tensor_allow_unsafe_data_ptr_access"


def _enumerated_switch(name: str) -> _Switch:
    get, put = (getattr(torch._C, f"_{verb}_{name}") for verb in ("get", "set"))

    def read() -> Any:
        value = get()
        return getattr(value, "name", value)  # an enum is stored by its name

    def write(value: Any) -> None:
        members = getattr(type(get()), "__members__", None)
        put(members[value] if members else value)

    return _Switch(read, write)


def _enumerated_switches() -> dict[str, _Switch]:
    """Return a switch for each remaining pair of `torch._C._get_NAME` and `_set_NAME`."""
    names = [name.removeprefix("_get_") for name in dir(torch._C) if name.startswith("_get_")]
    return {
        name: _enumerated_switch(name)
        for name in names
        if hasattr(torch._C, f"_set_{name}") and name not in _NOT_ENUMERATED
        # On ROCm, reading these opens the GPU, and forks could not use it afterwards.
        if not (torch.version.hip and name.endswith("preferred_backend"))
    }


_SWITCHES = _MODES | _COMMON_SWITCHES | _RARE_SWITCHES | _enumerated_switches()
_UNDOCUMENTED = _enumerated_switches().keys() - _DOCUMENTED_PAIRS


@functools.lru_cache(maxsize=1)
def _config_module_names(module_count: int) -> list[str]:
    """Return the names of the loaded config modules.

    The result is cached until the next import, because touching every module takes milliseconds in
    a fork.
    """
    return [name for name in sys.modules.copy() if "config" in name]


def _defaults_of(module: Any) -> Flags:
    entries = getattr(module, "_config", {})
    # Before torch 2.6, the entries are the values, and the defaults are kept apart.
    return vars(module).get("_default") or {name: entry.default for name, entry in entries.items()}


def _config_default(name: str) -> Any:
    module, _, setting = name.partition(":")
    return copy.copy(_defaults_of(sys.modules[module])[setting])


def _changed_configs() -> Flags:
    """Return the changed settings of modules like `torch._inductor.config`, by "module:setting"."""
    changed = {}
    for module_name in _config_module_names(len(sys.modules)):
        if isinstance(module := sys.modules.get(module_name), ConfigModule):
            for name, default in _defaults_of(module).items():
                if not (hasattr(module, "_is_default") and module._is_default(name)):
                    value = operator.attrgetter(name)(module)
                    if value != default:
                        changed[f"{module_name}:{name}"] = value
    changed.pop(_IGNORED_CONFIG, None)
    return changed


def _write_config(name: str, value: Any) -> None:
    module, _, setting = name.partition(":")
    setattr(importlib.import_module(module), setting, value)


def _read_switches() -> Flags:
    flags = {}
    for name, switch in _SWITCHES.items():
        # Older torch lacks some switches; newer torch refuses to read the old TF32 switches once
        # the new ones were set; and some enumerated getters want an argument.
        with contextlib.suppress(AttributeError, RuntimeError, TypeError):
            flags[name] = switch.read()
    return flags


_AT_START = _read_switches()


def read_flags() -> Flags:
    """Return all modes and switches, and the config settings that differ from their defaults."""
    return _read_switches() | _changed_configs()


def read_settings() -> Flags:
    """Return the flags without the undocumented ones, which torch may set for itself."""
    return {name: value for name, value in read_flags().items() if name not in _UNDOCUMENTED}


def read_modes() -> Flags:
    return {name: value for name, value in _read_switches().items() if name in _MODES}


def apply_flags(flags: Flags) -> None:
    current = read_flags()
    for name, value in flags.items():
        if name not in current or current[name] != value:
            write = _SWITCHES[name].write if name in _SWITCHES else partial(_write_config, name)
            write(value)
            current = read_flags()  # setting one switch may change another


def restore_flags(flags: Flags) -> None:
    """Restore a result of `read_settings`. Config settings that it lacks get their defaults."""
    defaults = {name: _config_default(name) for name in _changed_configs().keys() - flags.keys()}
    apply_flags(flags | defaults)


def recorded_flags() -> Flags:
    """Return the common switches and the changed ones, as values that JSON can hold."""
    return {
        name: value if isinstance(value, bool | int | float | str | None) else _as_text(value)
        for name, value in read_flags().items()
        if name in _COMMON_SWITCHES or name not in _AT_START or value != _AT_START[name]
    }


def _as_text(value: Any) -> str:
    """Return a text for the value that is the same in every process.

    An object's repr may include its address, so its name is used instead.
    """
    if isinstance(value, list | tuple | dict):
        return repr(value)
    return str(getattr(value, "__qualname__", type(value).__name__))
