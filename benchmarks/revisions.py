"""The gate and its explanation: `python benchmarks/revisions.py [gate|why [N [THREADS]]]`.

It plants commits in a scratch repository around torchvision's resnet18 and a transformer block.
Every second trial runs beside the calibration's load. N is the number of trials: 40 for the gate,
25 for why. THREADS is by default one for each core.
With another checkout on PYTHONPATH, it tries that one.
"""

import contextlib
import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import benchlib
from benchlib.studies.calibration.load import bursty_load

MARGIN = "3%"
PLANTED_SHARE = 0.06

MODEL = """
import torch
import torchvision
from torch import nn
from torch.nn import functional as F


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(128, 3 * 128)
        self.mix = nn.Linear(128, 512)

    def forward(self, tokens):
        q, k, v = self.project(tokens).view(1, -1, 3, 4, 32).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v)
        tokens = heads.transpose(1, 2).flatten(2)
        return self.mix(tokens)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.attention = torchvision.models.resnet18(), Attention()

    def forward(self, image):
        net = self.backbone
        x = net.relu(net.bn1(net.conv1(image)))
        x = net.layer2(net.layer1(net.maxpool(x)))
        mixed = self.attention(x.flatten(2).transpose(1, 2))
        pooled = mixed.mean(1)
        x = net.avgpool(net.layer4(net.layer3(x))).flatten(1)
        return net.fc(x + pooled)


def setup():
    model, image = Net().eval(), torch.randn(1, 3, 160, 160)
    return torch.no_grad()(lambda: model(image))
"""
STEM = "        x = net.layer2("
# Each cause: the text that it replaces, the new text, and the first rows that would name it.
CAUSES = {
    "an added copy": (
        STEM,
        f"        x = x.transpose(1, 3).contiguous().transpose(1, 3).contiguous()\n{STEM}",
        ("aten::copy_",),
    ),
    "a lost fusion": (
        "F.scaled_dot_product_attention(q, k, v)",
        "(w := (q @ k.transpose(2, 3) / 32**0.5).exp()) / w.sum(-1, keepdim=True) @ v",
        ("scaled_dot_product", "aten::bmm", "aten::exp", "aten::div"),
    ),
    "a dtype promotion": (
        "self.mix(tokens)",
        "F.linear(tokens.double(), self.mix.weight.double(), self.mix.bias.double()).float()",
        ("float64",),
    ),
    "a Python loop": (
        "mixed.mean(1)",
        "sum(mixed[:, i] for i in range(mixed.shape[1])) / mixed.shape[1]",
        ("(outside operators)", "aten::add", "aten::select"),
    ),
    "a changed shape": (
        "net.conv1(image)",
        "net.conv1(F.pad(image, (0, 96, 0, 96)))[..., :80, :80]",
        ("256×256",),
    ),
}
# The wait is a share of the call's own time, so the commit costs 6% at any speed of the machine.
SLOWER = f"""
import time

plain_forward = Net.forward


def forward(self, image):
    start = time.perf_counter()
    output = plain_forward(self, image)
    end = start + (time.perf_counter() - start) * {1 + PLANTED_SHARE}
    while time.perf_counter() < end:
        pass
    return output


Net.forward = forward
"""


def git(*arguments: str) -> None:
    identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.org"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def against_main(source: str, is_loaded: bool, **settings: object) -> tuple[benchlib.Run, float]:
    Path("scratch_model.py").write_text(source)
    git("commit", "--all", "--allow-empty", "--message=a trial")
    setup = importlib.import_module("scratch_model").setup
    with bursty_load() if is_loaded else contextlib.nullcontext():
        start = time.monotonic()
        sides = ["git:main", "current"]
        run = benchlib.measure(setup, environments=sides, progress=False, **settings)
        return run, time.monotonic() - start


def gate(trials: int = 40, threads: int | None = None) -> None:
    right, longest_s = 0, 0.0
    for trial in range(trials):
        is_loaded, is_slower = bool(trial % 2), bool(trial // 2 % 2)
        source = MODEL + SLOWER if is_slower else MODEL.replace("pooled", "summary")
        run, seconds = against_main(source, is_loaded, margin=MARGIN, threads=threads)
        try:
            run.assert_no_slower(MARGIN)
            outcome = "within"
        except AssertionError as error:
            outcome = "slower" if " is slower: " in str(error) else "unjudged"
        right += outcome == ("slower" if is_slower else "within") and seconds <= 60
        longest_s, row = max(longest_s, seconds), run.table().iloc[1]
        print(
            f"{'loaded' if is_loaded else 'idle':6} {'6%' if is_slower else '0%'}: {outcome:8} "
            f"{1 / row.speedup - 1:+.1%} in {row.rounds} rounds and {seconds:.0f} s",
            flush=True,
        )
    print(f"Right within 60 s: {right} of {trials}. The longest took {longest_s:.0f} s.")


def why(trials: int = 25, threads: int | None = None) -> None:
    right = 0
    for trial in range(trials):
        cause, (old, new, names) = list(CAUSES.items())[trial % len(CAUSES)]
        source = MODEL.replace(old, new)
        run, seconds = against_main(source, bool(trial % 2), explain=True, threads=threads)
        first = (table := run.explanation()).iloc[0]
        right += (is_named := any(name in f"{first.operator} {first.note}" for name in names))
        print(
            f"{'loaded' if trial % 2 else 'idle':6} {cause}, "
            f"{seconds:.0f} s: {first.operator}{'' if is_named else ' (WRONG)'}\n"
            f"       {table.attrs['sentences'][0]}",
            flush=True,
        )
    print(f"The first row names the cause in {right} of {trials}.")


def main(parts: list[str], numbers: list[int]) -> None:
    Path("scratch_model.py").write_text(MODEL)
    git("init", "--initial-branch=main")
    git("add", "--all")
    git("commit", "--message=the model")
    git("switch", "--create=trial")
    sys.path.insert(0, str(Path.cwd()))
    sys.dont_write_bytecode = True  # two trials may write files of one size within a second
    if "gate" in parts:
        gate(*numbers)
    if "why" in parts:
        why(*numbers)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(sys.argv[1:2] or ["gate", "why"], list(map(int, sys.argv[2:])))
