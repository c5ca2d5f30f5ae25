"""`%%compare` in a real kernel, on what people have in theirs."""

import os
import signal

import pytest
from jupyter_client.manager import run_kernel

QUICK = "%%compare rounds=2 seconds=0.004"


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    """Returns all that a cell has shown, as text."""
    with run_kernel(cwd=tmp_path_factory.mktemp("kernel")) as client:

        def run(code):
            messages = []
            reply = client.execute_interactive(code, timeout=300, output_hook=messages.append)
            assert reply["content"]["status"] == "ok", reply["content"]
            return " ".join(str(message["content"]) for message in messages[2:])

        run.client = client
        run("%load_ext benchlib\nimport time, torch\nfrom torch import nn")
        yield run


@pytest.mark.slow
def test_a_hugging_face_model_is_checked_without_its_cache(run_cell):
    pytest.importorskip("transformers")
    run_cell(
        "from transformers import GPT2Config, GPT2LMHeadModel\n"
        "sizes = dict(n_layer=1, n_embd=8, n_head=2, vocab_size=9)\n"
        "model = GPT2LMHeadModel(GPT2Config(**sizes)).eval()\n"
        "ids = torch.arange(5)[None]"
    )
    shown = run_cell(f"{QUICK} out=run\nmodel(ids)\nmodel(ids, use_cache=False)")
    assert "outputs agree" in shown and "DynamicCache" in shown
    assert "differs" in run_cell(f"{QUICK}\nmodel(ids)\nmodel(ids + 1)")


def test_a_torchscript_module_and_a_cached_helper(run_cell):
    run_cell(
        "import functools\n"
        "plain = nn.Sequential(nn.Linear(4, 4), nn.ReLU())\n"
        "scripted = torch.jit.script(plain)\n"
        "@functools.cache\ndef ones(n):\n    return torch.ones(n)"
    )
    cell = "with torch.inference_mode():\n    plain(ones(4))\n---\nscripted(ones(4))"
    assert "outputs agree" in run_cell(f"{QUICK}\n{cell}")


def test_data_loaders_and_a_word_on_their_random_augmentation(run_cell):
    run_cell(
        "class Noisy(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 4\n"
        "    def __getitem__(self, i): return i, torch.rand(2)\n"
        "one = torch.utils.data.DataLoader(Noisy(), 2)\n"
        "two = torch.utils.data.DataLoader(Noisy(), 2, num_workers=1, persistent_workers=True)\n"
        "_ = list(two)"
    )
    assert "outputs agree" in run_cell(f"{QUICK}\n[i for i, _ in one]\n[i for i, _ in two]")
    assert "changes from call to call" in run_cell(f"{QUICK}\nlist(one)\nlist(two)")


@pytest.mark.slow
def test_progress_shows_during_a_long_first_call(run_cell):
    cell = "%%compare rounds=1 seconds=0.004\ntime.sleep(3) or 1 / 0\n1\n1"
    shown = run_cell(cell)
    assert "Checking" in shown and "stderr" not in shown


def test_a_mistake_and_an_interrupt_each_show_one_line(run_cell):
    def error_of(code, on_output=lambda message: None):
        reply = run_cell.client.execute_interactive(code, timeout=300, output_hook=on_output)
        return reply["content"]["traceback"]

    (line,) = error_of(f"{QUICK}\ntroch.ones(1)\ntorch.ones(1)")
    assert "Did you mean 'torch'?" in line

    kernel = [int(run_cell("import os; print('<', os.getpid(), '>')").split("< ")[1].split()[0])]

    def interrupt_once(message):
        if kernel and "Timing" in str(message["content"].get("data")):
            os.kill(kernel.pop(), signal.SIGINT)

    (line,) = error_of("%%compare rounds=1000 seconds=100 out=cut\n1\n1", interrupt_once)
    assert line.startswith("Stopped.") and "cut' and resume=True" in line
