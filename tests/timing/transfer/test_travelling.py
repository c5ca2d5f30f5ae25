"""Whatever runs in the caller reaches the workers as it is, or is named."""

import contextvars
import ctypes
import functools
import importlib
import itertools
import sqlite3
import sys
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import benchlib
from benchlib import InputError, grid
from benchlib.errors import NoTime
from benchlib.notebook.magic import compare_cell
from benchlib.timing.processes import templates
from benchlib.timing.schedule import passes as schedule
from benchlib.timing.schedule.fingerprint import fingerprints
from benchlib.timing.transfer import data_file
from benchlib.timing.transfer.data_file import NUMPY, Block, DataFile
from benchlib.timing.transfer.pickling import CodePickler
from benchlib.timing.values.contents import Contents

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|weight_norm)")

QUICK = "rounds=2 seconds=0.004 threads=1"
LARGE = 1 << 19  # this many floats may be shared


@pytest.fixture(scope="module")
def travel(tmp_path_factory):
    def send(value):
        path = tmp_path_factory.mktemp("data") / "data"
        packed = CodePickler([send], path).dumps(value, "it")
        return DataFile(path).load([packed], share=False)[0]

    return send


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
    weakly_held.layer = nn.Linear(4, 4)  # its owner does not travel
    layer, dead = weakref.ref(weakly_held.layer), weakref.ref(set())
    method = weakref.WeakMethod(layer().forward)
    return lambda x: layer()(x) + method()(x) + (dead() is None)


def with_context():
    scale, shift = contextvars.ContextVar("scale", default=2), contextvars.ContextVar("shift")
    shift.set(3)
    return lambda x: x * scale.get() + shift.get()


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
    "operator": lambda: torch.ops.aten.relu.default,
    "operators": lambda: torch.ops.aten.relu,
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_objects_compute_the_same_in_a_worker(kind, measure):
    function, x = ORDINARY[kind](), torch.randn(1, 1, 4, 4)
    expected = function(x).detach()
    pair = {"known": lambda: expected, "sent": lambda: function(x)}
    run = measure(lambda side: pair[side], grid(side=list(pair)), compare="side", rounds=1)
    row = run.table().iloc[1]
    assert row.status == "ok", row.reason + row.traceback


def test_an_exported_program_travels_whole(travel):
    layer, x = nn.Linear(4, 4), torch.randn(1, 1, 4, 4)
    assert torch.equal(travel(exported(layer)).module()(x), layer(x))


def test_a_module_that_was_compiled_in_place_stays_compiled(travel):
    layer = nn.Sequential(nn.Identity())
    layer.compile(backend=lambda graph, inputs: lambda *_: [torch.tensor(7.0)])
    layer.register_forward_hook(lambda layer, inputs, output: output * 2)
    assert travel(layer)(torch.ones(())) == 7


def test_an_optimizer_keeps_its_hooks_its_attributes_and_its_scheduler(travel, recwarn):
    optimizer, steps = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1), []
    optimizer.register_step_post_hook(lambda optimizer, *_: steps.append(optimizer.note))
    optimizer.note = "kept"
    scheduler, copied_steps = travel((torch.optim.lr_scheduler.StepLR(optimizer, 1), steps))
    scheduler.optimizer.step()
    scheduler.step()
    assert (steps, copied_steps, recwarn.list) == ([], ["kept"], [])


def test_a_scripted_model_and_its_optimizer_still_share_their_parameters(travel):
    model = torch.jit.script(nn.Sequential(nn.Linear(2, 1)))
    x = torch.ones(2)
    copy, optimizer = travel((model, torch.optim.SGD(model.parameters(), 1)))
    copy(x).backward()
    optimizer.step()
    assert torch.allclose(copy(x), model(x) - 3)


@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_tensor_keeps_its_hooks_also_if_they_refer_to_it(travel, make):
    def negate_gradient(tensor):
        tensor.grad.neg_()

    weight = make(torch.tensor(3.0))
    weight.register_hook(lambda gradient: gradient * weight.detach())
    weight.register_post_accumulate_grad_hook(negate_gradient)
    (copy := travel(weight)).backward()
    assert copy.grad == -3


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


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("kind", UNUSUAL_TENSORS)
def test_an_unusual_tensor_travels_and_has_a_fingerprint(travel, kind):
    tensor, other = (UNUSUAL_TENSORS[kind](torch.arange(6.0).view(2, 3) + n) for n in (1, 2))
    copy = travel(tensor)
    assert (type(copy), copy.dtype) == (type(tensor), tensor.dtype)
    assert Contents(copy).equals(Contents(copy))
    of_copy, of_tensor, of_other = (fingerprints({"x": x}) for x in (copy, tensor, other))
    assert of_copy == of_tensor
    assert (of_tensor == of_other) == (kind in ("meta", "lazy", "empty uint16"))


def test_the_weights_of_a_scripted_model_count_in_its_fingerprint():
    model = torch.jit.script(nn.Linear(2, 2))
    before = fingerprints({"model": model})
    assert before == fingerprints({"model": model})
    model.bias.detach().add_(1)
    assert before != fingerprints({"model": model})


def test_an_object_that_cannot_be_rebuilt_gets_the_same_advice():
    class Fragile:
        def __reduce__(self):
            return getattr, (ctypes, "missing")

    with pytest.raises(NoTime, match=r"can't be rebuilt.*missing.*in_process=True"):
        repr(compare_cell(QUICK, "bool(fragile)\nTrue", {"fragile": Fragile()}).speedup)


def test_a_data_loader_leaves_its_persistent_workers_behind(travel):
    loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
    batches = [batch.tolist() for batch in loader]
    assert [batch.tolist() for batch in travel(loader)] == batches


def test_gradients_travel_since_an_optimizer_would_skip_its_step(travel):
    layer = nn.Linear(2, 1)
    layer(torch.ones(2)).backward()
    copy, optimizer = travel((layer, torch.optim.SGD(layer.parameters(), 1)))
    optimizer.step()
    assert torch.equal(copy.weight, layer.weight - 1)


def test_a_backward_pass_into_a_graph_that_stayed_behind_gets_a_warning():
    names = {"hidden": nn.Linear(2, 2)(torch.ones(2))}
    cell = "hidden.sum()\nhidden.sum().backward(retain_graph=True)"
    forward, backward = compare_cell(f"{QUICK} check=False", cell, names).run.table().warnings
    assert "stayed in the caller" in backward and "stayed in the caller" not in forward


def test_views_keep_their_strides_and_still_share_their_memory(travel):
    whole = torch.arange(24.0).view(4, 6)
    copy, column, empty, packed = travel((whole, whole[:, 1], whole[:0], whole.to_mkldnn()))
    column += 100
    assert (column.stride(), copy[0, 1], empty.shape) == ((6,), 101, (0, 6))
    assert torch.equal(packed.to_dense(), whole)


@given(
    st.tuples(*[st.slices(30)] * 2),
    st.sampled_from(["f4", ">i2", "c16", "U3", "M8[s]"]),
    st.booleans(),
)
def test_any_view_of_an_array_keeps_its_values_and_strides(travel, slices, dtype, transposed):
    view = np.arange(900).reshape(30, 30).astype(dtype)[slices]
    view = view.T if transposed else view
    copy = travel(view)
    assert np.array_equal(copy, view)
    assert view.flags.forc or (copy.strides, copy.dtype) == (view.strides, view.dtype)


def test_data_is_written_once_and_lands_anew_unless_it_is_shared(tmp_path):
    weights = {"torch": torch.rand(LARGE), "numpy": np.random.rand(LARGE // 2)}
    pickler = CodePickler([], tmp_path / "data")
    packed = [pickler.dumps(weights, "it") for _ in range(3)]
    assert (tmp_path / "data").stat().st_size == 8 * LARGE and len(packed[0]) < 1000
    data = DataFile(tmp_path / "data")
    first, shared, own = (data.load([packed[0]], share)[0] for share in (True, True, False))
    for name in weights:
        assert np.shares_memory(first[name], shared[name])
        assert not np.shares_memory(first[name], own[name])
    assert data.unchanged_bytes() == 8 * LARGE
    shared["numpy"][-1] += 1
    assert data.unchanged_bytes() == 0
    data.is_mapped = True
    mapped = data.load([packed[0]], False)[0]["torch"]
    assert torch.equal(mapped.neg_(), -weights["torch"])
    assert torch.equal(data.load([packed[0]], False)[0]["torch"], weights["torch"])


@pytest.mark.parametrize("floats", [100, LARGE])
@pytest.mark.parametrize("in_two_pickles", [False, True])
def test_no_tensor_always_gets_its_pages_first(tmp_path, monkeypatch, floats, in_two_pickles):
    touched, firsts, turns = [], set(), set()
    monkeypatch.setattr(data_file, "_map_pages", touched.append)
    pair = torch.zeros(floats), torch.ones(floats)
    pickler = CodePickler([], tmp_path / "data")
    packed = [pickler.dumps(part, "it") for part in (pair if in_two_pickles else [pair])]
    for _ in range(40):
        touched.clear()
        loaded = DataFile(tmp_path / "data").load(packed, share=False)
        owners = [piece.cast("f")[0] for piece in touched]
        assert all(map(torch.equal, loaded if in_two_pickles else loaded[0], pair))
        firsts.add(owners[0])
        turns.add(len(list(itertools.groupby(owners))))
    assert firsts == {0, 1}
    assert (max(turns) > 2) == (floats == LARGE)


@pytest.mark.parametrize("writes", [False, True])
def test_variants_share_large_tensors_unless_one_writes_to_them(measure, tmp_path, writes):
    x = torch.ones(LARGE)

    def setup(side):
        np.addresses = {*getattr(np, "addresses", ()), x.data_ptr()}
        with (tmp_path / "copies").open("a") as log:
            print(len(np.addresses), file=log)
        if writes and side == "b":
            x.numpy()[7] = 2
        return x.min

    table = measure(setup, grid(side=["a", "b"]), compare="side", threads=1).table()
    assert table.status.tolist() == ["ok", "ok"]
    assert max((tmp_path / "copies").read_text().split()) == ("2" if writes else "1")


@pytest.mark.parametrize("disturbs", [False, True])
def test_variants_part_for_a_switch_and_not_for_the_speed_of_mapped_data(
    measure, monkeypatch, disturbs
):
    monkeypatch.setattr(schedule, "differ_from_pilots", lambda *_, **__: True)
    x = torch.ones(LARGE)

    def setup(side):
        np.is_switched = getattr(np, "is_switched", False) or (disturbs and side == "b")
        is_copy = x.untyped_storage().resizable()
        return lambda: time.sleep(0.01 * (1 + 2 * is_copy + 2 * np.is_switched)) or x[0]

    table = measure(setup, grid(side=["a", "b"]), compare="side", threads=1).table()
    assert set(table.apart) == {"they disturb each other in one process" if disturbs else ""}


@pytest.mark.parametrize(
    "change", [torch.Tensor.neg_, lambda x: x[:2].copy_(x[:2].flip(0)), lambda x: x[-1].add_(1)]
)
def test_the_quick_digest_of_large_data_sees_signs_orders_and_ends(change):
    x = torch.rand(LARGE + 5, dtype=torch.float64)
    before = Contents(x)
    assert before.equals(Contents(x.clone()))
    change(x)
    assert not before.equals(Contents(x))


def test_what_cannot_travel_is_named_and_can_be_measured_in_the_caller():
    model = nn.Sequential(nn.ReLU())
    model[0].sources = {"main": sqlite3.connect(":memory:")}
    names = {"model": model, "x": torch.ones(3), "numbers": (n for n in range(3))}
    with pytest.raises(InputError, match=r"`model\.0\.sources\['main'\]`.*in_process=True"):
        compare_cell(QUICK, "model(x)\nx.relu()", names)
    with pytest.raises(InputError, match="`numbers`"):
        benchlib.compare(int, lambda numbers=names["numbers"]: 0)
    with pytest.warns(UserWarning, match="intervals leave out"):
        result = compare_cell(f"{QUICK} in_process=True", "model(x)\nx.relu()", names)
        assert result.speedup > 0 and "intervals leave out" in result._repr_html_()
        assert compare_cell(f"{QUICK} in_process=True", "model(x)\n-x", names).verdict == "mismatch"


@pytest.mark.skipif(not templates.FORK_IS_SAFE, reason="there are no templates")
def test_a_library_is_imported_once_and_the_users_module_every_time(measure, tmp_path, monkeypatch):
    import torchvision

    (tmp_path / "edited_helper.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    helper = importlib.import_module("edited_helper")

    def setup():
        facts = {"value": helper.VALUE, "template": psutil.Process().parent().ppid()}
        return benchlib.Workload(torchvision.get_image_backend, details=lambda: facts)

    first = measure(setup, rounds=1).table().iloc[0]
    (tmp_path / "edited_helper.py").write_text("VALUE = 22")
    with pytest.warns(UserWarning, match=r"`edited_helper.VALUE` \(22 in its file\)"):
        second = measure(setup, rounds=1).table().iloc[0]
    assert (first.value, second.value) == (1, 22)
    assert first.template == second.template != templates.shared_base_template().process.pid


@pytest.mark.skipif(not templates.FORK_IS_SAFE, reason="there are no templates")
def test_the_module_of_a_changed_setting_is_imported_once_too(measure):
    def setup():
        return benchlib.Workload(
            int, details=lambda: {"template": psutil.Process().parent().ppid()}
        )

    with importlib.import_module("torch._inductor.config").patch(epilogue_fusion=False):
        template = measure(setup, rounds=1).table().template[0]
    assert template != templates.shared_base_template().process.pid


def test_a_block_that_several_threads_read_arrives_whole(tmp_path):
    data = np.random.default_rng(0).bytes((9 << 20) + 77)
    (tmp_path / "data").write_bytes(data)
    (loaded,) = DataFile(tmp_path / "data")._read([Block(64, len(data) - 64, NUMPY)]).values()
    assert loaded.tobytes() == data[64:]
