"""The notebooks for text generation and a training loop, on the user's own files."""

import shutil
import sys

import pytest
import yaml
from bs4 import BeautifulSoup

import benchlib

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="they are slow without forks"),
]

OWN = '''
import time
import torch

def wrong_position(model, example_inputs):
    forward = model.forward

    def shifted(position_ids, **more):
        return forward(position_ids=position_ids + 5 * (position_ids.shape[1] == 1), **more)

    model.forward = shifted
    return model

def llama():
    import transformers

    sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, vocab_size=64)
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.2, **sizes)
    return transformers.LlamaForCausalLM(config)

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.rand(4), torch.ones(1) * index

def loop():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    return dict(model=model, data=Slow(), optimizer=optimizer, loss=torch.nn.MSELoss())

def spawning():
    import multiprocessing, pathlib, pickle

    class Logged(type(multiprocessing.get_context("fork"))):
        """Like spawn, it takes nothing from a cell. Real spawning would take minutes."""

        def Process(self, **options):
            assert b"__main__" not in pickle.dumps(options["args"][1])
            pathlib.Path(__file__).with_name(f"spawned-{time.time()}").touch()
            return super().Process(**options)

    loader = torch.utils.data.DataLoader(Slow(), 4, num_workers=1, multiprocessing_context=Logged())
    return loop() | dict(data=loader)

def doubled(model, example_inputs):
    model.register_forward_hook(lambda module, inputs, output: 30 * output)
    return model
'''
QUICK = {"rounds": 2, "seconds": 0.01, "threads": 1}
GENERATION = {"model": "own.py:llama", "prompt_length": 6, "batch": 2, "new_tokens": 3}
TRAINING = {"factory": "own.py:loop", "batch": 4, "workers": [0, 1], "changes": "own.py:doubled"}


@pytest.fixture
def run_config(cli, root, tmp_path):
    def run(name, parameters, env=None):
        shutil.copytree(root / "notebooks", tmp_path / "notebooks")
        (folder := tmp_path / "params" / name).mkdir(parents=True)
        (folder / "own.py").write_text(OWN)
        (folder / "mine.yaml").write_text(yaml.dump(QUICK | parameters))
        done = cli("run", folder / "mine.yaml", "--out", "o", cwd=tmp_path, env=env or {})
        return done, tmp_path / "o" / name / "mine"

    return run


def test_a_wrong_position_in_the_cache_is_a_mismatch_and_bfloat16_is_none(run_config):
    pytest.importorskip("transformers")
    changes = ["no_cache", "static_cache", "bfloat16", "own.py:wrong_position"]
    done, out = run_config("generation", GENERATION | {"changes": changes})
    table = benchlib.load(out / "changes").table()
    assert table.status.tolist() == ["ok"] * 4 + ["mismatch"], done.stderr
    assert benchlib.load(out).table().cache_bytes[0] == 2 * 2 * 8 * 32 * 4
    assert "tokens/s" in (out / "report.html").read_text(encoding="utf-8")


def test_a_loop_that_waits_for_its_data_and_a_change_that_alters_the_loss(run_config):
    done, out = run_config("training_loop", TRAINING | {"memory_budget": "1GiB"})
    assert "bottleneck is data loading" in (out / "report.html").read_text("utf-8"), done.stderr
    text = BeautifulSoup((out / "report.html").read_bytes(), "html.parser").get_text()
    assert "within 1.00 GiB is 64" in text  # all there are
    assert "may be cached" not in (out / "report.html").read_text("utf-8")
    assert set(benchlib.load(out / "loaders").table().status) == {"ok"}
    assert benchlib.load(out / "steps").table().status.tolist() == ["ok", "mismatch"]


def test_workers_that_are_not_forks_are_started_as_the_user_has_asked(run_config, tmp_path):
    parameters = {"factory": "own.py:spawning", "workers": 1, "changes": None, "prefetch": None}
    done, out = run_config("training_loop", parameters | {"rounds": 1}, {"BENCHLIB_FORK": "0"})
    assert done.returncode == 0, done.stderr
    assert set(benchlib.load(out).table().status) == {"ok"}
    assert len(list(tmp_path.glob("params/*/spawned-*"))) > 4


@pytest.mark.parametrize(
    ("name", "parameters", "words"),
    [
        ("generation", {"model": "own.py:lama"}, "lama"),
        ("generation", {"prompts": "absent.txt"}, "absent.txt"),
        ("training_loop", {"factory": "own.py:Slow"}, "must return a dict"),
    ],
)
def test_bad_input_gets_one_line(run_config, name, parameters, words):
    pytest.importorskip("transformers")
    done, out = run_config(name, parameters)
    assert (done.returncode, out.exists()) == (2, False)
    assert words in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("name", "device"),
    [("generation", "cuda"), ("training_loop", "cuda"), ("training_loop", "cpu")],
)
def test_on_the_simulated_gpu(run_config, simulated_gpu, name, device):
    pytest.importorskip("transformers")
    parameters = GENERATION if name == "generation" else TRAINING | {"workers": 0}
    parameters = parameters | {"device": device, "changes": None}
    done, out = run_config(name, parameters, simulated_gpu)
    assert done.returncode == 0, done.stderr
    assert set(benchlib.load(out).table().status) == {"ok"}
