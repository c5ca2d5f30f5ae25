"""What is timed is what the caller has, in a fork and in the caller itself, and it stays so."""

import contextvars
import ctypes
import functools
import sqlite3
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import benchlib
from benchlib import InputError, Workload, grid
from benchlib.notebook.magic import compare_cell
from benchlib.revisions.fingerprint import fingerprints

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|weight_norm|nested tensors)")

QUICK = {"rounds": 2, "seconds": 0.004, "threads": 1}
LINE = "rounds=2 seconds=0.004 threads=1"
LARGE = 1 << 16  # this many floats get new memory in each round


def places(run):
    return {stored.place for stored in run.history.all_rounds}


@functools.lru_cache(maxsize=3)
def table(n):
    return torch.arange(n) if n < 5 else table(n - 1)


def doubled(x):
    return x * 2


def with_lock(layer):
    layer.lock, layer.local, layer.log = threading.RLock(), threading.local(), sys.stderr
    return layer


def attention(x):
    with sdpa_kernel(SDPBackend.MATH):
        return nn.functional.scaled_dot_product_attention(x, x, x)


class Branching(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x[..., :].cos(), (x,))


def with_hook(model):
    model.register_forward_hook(lambda model, inputs, output: output + 1)
    return model


def exported(model):
    return torch.export.export(model, (torch.ones(1, 1, 4, 4),))


def dispatching():
    function = functools.singledispatch(lambda value: value)
    function.register(torch.Tensor, doubled)
    function(torch.ones(1))  # this fills its cache, which has weak keys
    return function


def weakly_held():
    weakly_held.layer = nn.Linear(4, 4)
    layer, dead = weakref.ref(weakly_held.layer), weakref.ref(set())
    method = weakref.WeakMethod(layer().forward)
    return lambda x: layer()(x) + method()(x) + (dead() is None)


def with_context():
    scale, shift = contextvars.ContextVar("scale", default=2), contextvars.ContextVar("shift")
    shift.set(3)
    return lambda x: x * scale.get() + shift.get()


def with_database():
    db = sqlite3.connect(":memory:")
    return lambda x: x + db.execute("select 2").fetchone()[0]


def with_generator():
    twos = (2 for _ in iter(int, 1))
    return lambda x: x * next(twos)


ORDINARY = {
    "lru_cache": lambda: lambda x: x + table(6),
    "SDPBackend": lambda: attention,
    "script module": lambda: torch.jit.script(nn.Linear(4, 4)),
    "script function": lambda: torch.jit.script(doubled),
    "traced module": lambda: torch.jit.trace(nn.Linear(4, 4), torch.ones(4)),
    "frozen module": lambda: torch.jit.freeze(torch.jit.script(nn.Linear(4, 4).eval())),
    "script method": lambda: torch.jit.script(nn.Linear(4, 4)).forward,
    "script layer": lambda: nn.Sequential(torch.jit.script(nn.Linear(4, 4))),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "orthogonal": lambda: nn.Sequential(nn.utils.parametrizations.orthogonal(nn.Linear(4, 4))),
    "weight_norm": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
    "fx": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4))),
    "fx with a hook": lambda: with_hook(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4)))),
    "exported module": lambda: exported(nn.Linear(4, 4)).module(),
    "exported branch": lambda: exported(Branching()).module(),
    "singledispatch": dispatching,
    "weak references": weakly_held,
    "context variables": with_context,
    "locks": lambda: with_lock(nn.Linear(4, 4)),
    "sqlite": with_database,
    "generator": with_generator,
    "operator": lambda: torch.ops.aten.relu.default,
    "operators": lambda: torch.ops.aten.relu,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_objects_compute_the_same(kind, place):
    function, x = ORDINARY[kind](), torch.randn(1, 1, 4, 4)
    expected = function(x).detach()
    result = benchlib.compare(lambda: expected, lambda: function(x), **QUICK | {"rounds": 1})
    assert result.speedup and places(result.run) == {"caller" if kind == "sqlite" else place}


UNUSUAL_TENSORS = {
    "float8": lambda x: x.to(torch.float8_e4m3fn),
    "uint16": lambda x: x.to(torch.uint16),
    "empty uint16": lambda x: x[:0].to(torch.uint16),
    "jagged": lambda x: torch.nested.nested_tensor([x[:1], x], layout=torch.jagged),
    "nested": lambda x: torch.nested.nested_tensor([x[:1], x]),
    "mkldnn": torch.Tensor.to_mkldnn,
    "negated view": lambda x: torch.complex(x, -x).conj().imag,
    "meta": lambda x: x.to("meta"),
    "lazy": lambda x: nn.UninitializedParameter(),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", UNUSUAL_TENSORS)
def test_an_unusual_tensor_can_be_held_and_has_a_fingerprint(kind, place):
    values = torch.arange(2.0 * LARGE).view(2, -1) % 100
    tensor, same, other = (UNUSUAL_TENSORS[kind](values + n) for n in (1, 1, 2))
    assert benchlib.compare(lambda: id(tensor), lambda: id(tensor), **QUICK).speedup
    of_tensor, of_same, of_other = (fingerprints({"x": x}) for x in (tensor, same, other))
    assert of_tensor == of_same
    assert (of_tensor == of_other) == (kind in ("meta", "lazy", "empty uint16"))


def test_the_weights_of_a_scripted_model_count_in_its_fingerprint():
    model = torch.jit.script(nn.Linear(2, 2))
    before = fingerprints({"model": model})
    assert before == fingerprints({"model": model})
    model.bias.detach().add_(1)
    assert before != fingerprints({"model": model})


def test_one_librarys_patch_of_another_and_a_hook_on_all_modules_count(monkeypatch, place):
    monkeypatch.setattr(nn.functional, "relu", lambda x, inplace: torch.neg(x))
    names = {"layer": nn.ReLU(), "x": torch.ones(2)}
    with nn.modules.module.register_module_forward_hook(lambda layer, inputs, y: y * 3):
        assert compare_cell(LINE, "layer(x)\n-3 * x", names).speedup


def test_a_backward_pass_reaches_the_callers_graph_and_leaves_no_gradient(place):
    layer = nn.Linear(2, 2)
    names = {"hidden": layer(torch.ones(2)), "layer": layer, "torch": torch}
    step = "layer.zero_grad(); hidden.sum().backward(retain_graph=True); layer.bias.grad"
    assert compare_cell(LINE, f"{step}\n---\n{step}", names).speedup
    result = compare_cell(LINE, f"torch.ones(2)\n---\n{step}", names)
    assert "Only this variant computes the gradient of layer.weight" in repr(result)
    assert layer.bias.grad is None


def test_each_variant_trains_the_model_from_where_the_caller_has_it(place):
    model, x, losses = nn.Linear(256, 256), torch.randn(4, 256), []
    before, address = model.weight.detach().clone(), model.weight.data_ptr()
    optimizers = [torch.optim.Adam(model.parameters(), foreach=each) for each in (False, True)]

    def step(optimizer):
        optimizer.zero_grad()
        losses.append((loss := model(x).square().mean()).item())
        loss.backward()
        optimizer.step()
        return model.weight

    result = benchlib.compare(*(functools.partial(step, each) for each in optimizers), **QUICK)
    assert result.speedup, result
    assert torch.equal(model.weight, before) and model.weight.data_ptr() == address
    assert model.weight.grad is None and not any(each.state for each in optimizers)


def test_schedulers_variables_and_mapped_arrays_are_left_as_they_were(place, tmp_path):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1)
    scheduler, count = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.99), 0
    mapped = np.memmap(tmp_path / "m", "i8", "w+", shape=1)

    def step():
        nonlocal count
        optimizer.step(), scheduler.step()
        count, mapped[0] = count + 1, mapped[0] + 1
        return scheduler.last_epoch, count, int(mapped[0]), optimizer.param_groups[0]["lr"]

    assert benchlib.compare(step, step, **QUICK).speedup
    assert step() == (1, 1, 1, 0.99)


def test_a_lazy_module_still_works_afterwards(place):
    layer, x = nn.LazyLinear(2), torch.ones(3)
    assert benchlib.compare(lambda: layer(x), lambda: layer(x), **QUICK).speedup
    assert layer(x).shape == (2,)


def test_what_another_thread_writes_meanwhile_is_kept(no_fork):
    count, done, has_ended = torch.zeros(()), [], threading.Event()

    def work():
        while not has_ended.wait(0.002):
            done.append(count.add_(1))

    (thread := threading.Thread(target=work)).start()
    benchlib.compare(count.dim, count.dim, **QUICK)
    has_ended.set(), thread.join()
    assert count == len(done) > 0


def test_a_kernel_that_writes_through_a_kept_pointer_is_no_mismatch(place):
    out = torch.zeros(4 * LARGE, dtype=torch.uint8)
    pointer = out.data_ptr()

    def kernel():
        ctypes.memset(pointer, 1, len(out.zero_()))
        return out

    assert benchlib.compare(lambda: torch.ones_like(out), kernel, **QUICK).speedup


CHANGES = {
    "a tensor": lambda own: own.layer.weight.data.mul_(2),
    "through NumPy": lambda own: own.layer.weight.detach().numpy().fill(2),
    "a dtype": lambda own: own.layer.double(),
    "an attribute": lambda own: setattr(own.layer, "in_features", 3),
    "a hook": lambda own: own.layer.register_forward_hook(print),
    "nothing": lambda own: None,
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_set_up_that_changes_the_callers_objects_changes_no_other_variant(measure, place, change):
    own = types.SimpleNamespace(layer=nn.Linear(2, 2))
    weight = own.layer.weight.detach().clone()

    def is_untouched():
        layer = own.layer
        is_same = layer.weight.dtype == weight.dtype and torch.equal(layer.weight, weight)
        assert is_same and layer.in_features == 2 and not layer._forward_hooks
        return 1

    def setup(changes):
        if changes:
            CHANGES[change](own)
        return (lambda: 1) if changes else is_untouched

    table = measure(setup, grid(changes=[False, True]), compare="changes").table()
    assert table.status.tolist() == ["ok", "ok"] and is_untouched()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.ones, np.ones])
@pytest.mark.parametrize("shares", [True, False])
def test_arrays_get_new_memory_or_the_interval_allows_for_their_luck(place, tmp_path, kind, shares):
    def address(array):
        return array.data_ptr() if torch.is_tensor(array) else array.ctypes.data

    def read(array):
        (tmp_path / str(address(array))).touch()
        return array[0]

    first = kind(LARGE)
    second = first if shares else kind(LARGE)
    result = benchlib.compare(lambda: read(first), lambda: read(second), **QUICK | {"rounds": 6})
    can_move = place == "fork" or kind is torch.ones
    assert (len(list(tmp_path.iterdir())) > 3) == can_move
    assert ("fixed addresses" in result.run.method()) == (not can_move and not shares)
    assert can_move or shares or result.high / result.low > 1.08


def test_much_memory_that_all_variants_read_is_not_copied(place):
    x = torch.empty(17 << 20)
    address = x.data_ptr()
    result = benchlib.compare(lambda: 1 / (x.data_ptr() == address), lambda: x.dim() / 1, **QUICK)
    assert result.speedup and "fixed addresses" not in result.run.method()


def test_in_the_caller_variants_have_their_own_threads_and_switches(measure, no_fork):
    lock = threading.Lock()

    def setup(threads):
        torch.backends.mkldnn.enabled = threads == 1

        def call():
            assert (torch.get_num_threads(), torch.backends.mkldnn.enabled) == (
                threads,
                threads == 1,
            )
            return lock.locked() + 1

        return call

    run = measure(setup, grid(threads=[1, 2]), compare="threads")
    assert run.table().status.tolist() == ["ok", "ok"] and places(run) == {"caller"}
    assert torch.backends.mkldnn.enabled


def test_in_the_caller_an_exception_is_a_row_as_anywhere_else(no_fork):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        benchlib.compare(int, lambda: 1 / 0, **QUICK)


def with_gradient():
    (weight := torch.ones(2, requires_grad=True)).sum().backward()
    return weight


def test_equal_variants_hold_equal_memory_whichever_imports_a_library(
    measure, tmp_path, monkeypatch
):
    (tmp_path / "hefty.py").write_text("TABLE = b'1' * (64 << 20)")
    monkeypatch.syspath_prepend(tmp_path)
    folders = "benchlib.machine.libraries.LIBRARY_FOLDERS"
    monkeypatch.setattr(
        folders, (*sys.modules[folders.rpartition(".")[0]].LIBRARY_FOLDERS, str(tmp_path))
    )
    given = torch.ones(4 << 20)

    def setup(n):
        __import__("hefty")
        return Workload(given.sum)

    held = measure(setup, grid(n=[1, 2, 3]), compare="n", memory=True, rounds=1).table().held_bytes
    assert held.between(15 << 20, 24 << 20).all(), held  # the process may free a little


def test_without_a_fork_a_grid_runs_in_the_caller(measure, no_fork):
    run = measure(lambda n: torch.ones(n).sum, grid(n=[1, 2, 3]), memory=True)
    assert run.table().status.tolist() == ["ok"] * 3 and places(run) == {"caller"}
    assert "because BENCHLIB_FORK is 0" in run.method()
    assert run.table().warnings.str.contains("no memory figure").all()


@pytest.mark.parametrize("make", [with_gradient, lambda: np.ones((9, 9))[:, 0], threading.Lock])
def test_a_setting_that_needs_new_pythons_refuses_what_a_pickle_would_spoil(measure, no_fork, make):
    held = make()
    with pytest.raises(InputError, match=r"apart needs another process.*(would lose|`held`)"):
        measure(lambda: lambda: held, apart=True)


def test_a_caller_that_has_opened_cuda_gets_its_memory_from_a_new_python(measure, monkeypatch):
    monkeypatch.setattr("benchlib.timing.fork_safety.has_started_cuda", lambda: True)
    run = measure(lambda: lambda: torch.ones(4 << 20), memory=True)
    assert places(run) == {"caller"}
    assert run.table().peak_bytes[0] == pytest.approx(16 << 20, rel=0.1)


MODE = None


def sets_a_global_variable(variant):
    global MODE
    MODE = variant
    return lambda: 1 / (variant == MODE)


def test_set_ups_in_the_caller_may_not_change_for_good_what_the_calls_use(measure, no_fork):
    options = {"size": 0}

    def sets_an_option(variant):
        options["size"] = variant
        return lambda: options["size"] and 1

    table = measure(sets_an_option, grid(variant=[1, 2]), compare="variant").table()
    assert table.reason.str.contains("Copy them in the set-up").all()


def test_each_set_up_has_its_own_value_of_a_global_variable(measure, place):
    table = measure(sets_a_global_variable, grid(variant=[1, 2]), compare="variant").table()
    assert table.status.tolist() == ["ok", "ok"] and MODE is None


def test_set_ups_in_the_caller_may_fill_a_cache_that_the_calls_do_not_use(measure, no_fork):
    loaded = {}

    def setup(variant):
        return loaded.setdefault("data", torch.ones(8)).sum

    table = measure(setup, grid(variant=[1, 2]), compare="variant").table()
    assert table.status.tolist() == ["ok", "ok"]
