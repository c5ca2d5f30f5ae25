"""Puts the timeline behind the functions of `torch.cuda`, so that benchlib's own calls all run."""

import ctypes
import functools
import os
import time
import types

import simulated_driver
import simulated_tensors
import timeline
import torch

L2_BYTES = 1 << 18
MEMORY_BYTES = 1 << 30


class _State:
    is_initialized = False
    has_driver = False  # whether this process has started it, after which no fork can use it
    is_bad_fork = False
    device = 0
    seeds = ()
    current_streams = {}  # noqa: RUF012


def _initialize():
    if _State.is_bad_fork:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    _State.is_initialized = _State.has_driver = True


def _is_available():
    _State.has_driver = True
    return not _State.is_bad_fork


def _after_fork():
    _State.is_bad_fork = _State.has_driver


def _starting_driver(function):
    def start_and_call(*arguments, **keywords):
        _State.has_driver = True
        return function(*arguments, **keywords)

    return start_and_call


class _Library(ctypes.CDLL):
    """Before the driver has been started, its calls fail with CUDA_ERROR_NOT_INITIALIZED."""

    def __new__(cls, name, *arguments, **keywords):
        if name == "libcuda.so.1":
            return types.SimpleNamespace(cuDeviceGetCount=lambda _: 0 if _State.has_driver else 3)
        return super().__new__(cls)


def _index(device=None):
    _initialize()
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return _State.device if index is None else index


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", _index(device))
        self.queue = timeline.Queue(self.device.index)
        self.cuda_stream = len(timeline.streams)

    def wait_stream(self, other):
        self.queue.free_at = max(self.queue.free_at, Event().record(other).at)

    def query(self):
        return self.queue.free_at <= timeline.now()

    def synchronize(self):
        timeline.wait_until(self.queue.free_at)


class Event:
    def __init__(self, enable_timing=False):
        self._has_timing = enable_timing

    def record(self, stream=None):
        self.at = (stream or current_stream()).queue.add(timeline.EVENT_S)
        return self

    def query(self):
        return self.at <= timeline.now()

    def elapsed_time(self, end):
        if not (self._has_timing and self.query() and end.query()):
            raise RuntimeError("Both events must be completed, and have timing enabled.")
        tick_s = timeline.settings()["tick_s"]
        return (end.at // tick_s - self.at // tick_s) * tick_s * 1e3


class _OnStream:
    def __init__(self, stream):
        self._stream = stream

    def __enter__(self):
        self._before = current_stream(self._stream.device)
        torch.cuda.set_stream(self._stream)

    def __exit__(self, *_):
        torch.cuda.set_stream(self._before)


@functools.cache
def _default_stream(index):
    return Stream(index)


def current_stream(device=None):
    return _State.current_streams.get(index := _index(device)) or _default_stream(index)


def _set_device(device):
    _State.device = _index(device)
    timeline.open_context(_State.device)


def _properties(device=None):
    major, minor = timeline.settings()["capability"]
    return types.SimpleNamespace(
        name="Simulated GPU", uuid=_index(device), major=major, minor=minor, L2_cache_size=L2_BYTES
    )


class _Profile(torch.profiler.profile):
    """Adds the launched kernels as events."""

    def __init__(self, activities=(), **options):
        self._on_gpu = torch.profiler.ProfilerActivity.CUDA in activities
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **options)

    def __enter__(self):
        timeline.kernel_log.clear()
        return super().__enter__()

    def __exit__(self, *details):
        super().__exit__(*details)
        for seconds in timeline.kernel_log if self._on_gpu else ():
            kernel = torch.autograd.profiler_util.FunctionEvent(
                0, "kernel", 0, 0, seconds * 1e6, device_type=torch.autograd.DeviceType.CUDA
            )
            self.events().append(kernel)


class _RawProfile(torch.autograd.profiler.profile):
    """Gives each of torch's operators an empty kernel, and a record of CUPTI's overhead."""

    def __init__(self, *arguments, use_device=None, **options):
        super().__init__(*arguments, **options)
        self._on_gpu = use_device == "cuda"

    def __exit__(self, *details):
        super().__exit__(*details)
        if self._on_gpu and timeline.settings()["kernels_profiled"]:
            events = self.kineto_results.events()
            operators = [event for event in events if event.name().startswith("aten::")]
            events += [_kernel_of(event) for event in operators]
            events += [_kernel_of(event, "overhead", 1.0) for event in operators]
            self.kineto_results = types.SimpleNamespace(events=lambda: events)


def _kernel_of(operator, kind="kernel", seconds=timeline.EMPTY_KERNEL_S):
    return types.SimpleNamespace(
        activity_type=lambda: kind,
        is_user_annotation=lambda: False,
        device_type=lambda: torch.autograd.DeviceType.CUDA,
        linked_correlation_id=operator.correlation_id,
        duration_ns=lambda: seconds * 1e9,
    )


def install():
    memory = simulated_tensors.Memory
    functions = {
        "is_available": _is_available,
        "is_initialized": lambda: _State.is_initialized and not _State.is_bad_fork,
        "init": _initialize,
        "device_count": lambda: timeline.settings()["gpus"],
        "current_device": _index,
        "set_device": _set_device,
        "get_device_properties": _properties,
        "get_device_capability": lambda device=None: tuple(timeline.settings()["capability"]),
        "synchronize": lambda device=None: timeline.synchronize(_index(device)),
        "_sleep": lambda cycles: current_stream().queue.launch(cycles / timeline.MAX_MHZ / 1e6),
        "Stream": Stream,
        "Event": Event,
        "stream": _OnStream,
        "set_stream": lambda stream: _State.current_streams.update({stream.device.index: stream}),
        "current_stream": current_stream,
        "default_stream": lambda device=None: _default_stream(_index(device)),
        "memory_allocated": lambda device=None: memory.allocated,
        "max_memory_allocated": lambda device=None: memory.peak,
        "reset_peak_memory_stats": memory.reset_peak,
        "memory_stats": lambda device=None: {"allocation.all.allocated": memory.counts[device]},
        "mem_get_info": lambda device=None: (MEMORY_BYTES - memory.allocated, MEMORY_BYTES),
        "memory_snapshot": lambda: memory.segments,
        "empty_cache": lambda: None,
        "manual_seed_all": lambda seed: setattr(_State, "seeds", [seed]),
        "get_rng_state_all": lambda: _State.seeds,
        "set_rng_state_all": lambda seeds: setattr(_State, "seeds", seeds),
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda *_, **__: True,
    }
    for name, function in functions.items():
        assert hasattr(torch.cuda, name), name
        setattr(torch.cuda, name, function)
    private = {
        "_cuda_hasPrimaryContext": timeline.contexts.__contains__,
        "_cuda_clearCublasWorkspaces": memory.clear_workspace,
    }
    for name, function in private.items():
        assert hasattr(torch._C, name) or not torch.backends.cuda.is_built(), name
        setattr(torch._C, name, function)
    # Autograd's engine counts the GPUs, even for a backward pass on the CPU.
    torch.autograd._engine_run_backward = _starting_driver(torch.autograd._engine_run_backward)
    ctypes.CDLL = _Library
    torch.backends.cudnn.version = lambda: 0
    torch.profiler.profile, torch.autograd.profiler.profile = _Profile, _RawProfile
    time.perf_counter = timeline.now
    os.register_at_fork(after_in_child=_after_fork)
    simulated_tensors.install(current_stream)
    simulated_driver.install()
