import gzip
import struct

import pytest
import torch
import torchvision

from benchlib import InputError, binary
from benchlib.binary import mnist

IMAGES = struct.pack(">4I", 0x803, 5, 28, 28) + bytes(range(196)) * 20
LABELS = struct.pack(">2I", 0x801, 5) + bytes([3, 1, 4, 1, 5])


def write(folder, part="t10k", images=IMAGES, labels=LABELS, name=str):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name(f"{part}-images-idx3-ubyte")).write_bytes(images)
    (folder / name(f"{part}-labels-idx1-ubyte")).write_bytes(labels)


@pytest.mark.parametrize("place", ["", "MNIST/raw"])
@pytest.mark.parametrize("packing", [bytes, gzip.compress])
@pytest.mark.parametrize("name", [str.upper, "{}.gz".format, lambda n: n.replace("-idx", ".idx")])
def test_files_read_the_same_however_they_were_saved(tmp_path, place, packing, name):
    write(tmp_path / place, images=packing(IMAGES), labels=packing(LABELS), name=name)
    digits = mnist.load(tmp_path)
    assert digits.labels.tolist() == [3, 1, 4, 1, 5]
    assert digits.images[0, 0, 2] == pytest.approx((2 / 255 - 0.1307) / 0.3081)


def test_no_image_is_both_trained_on_and_scored(tmp_path):
    write(tmp_path)
    alone, only_the_last_is_right = mnist.load(tmp_path), torch.eye(10)[[5] * 5]
    assert (len(alone.training[0]), alone.accuracy(only_the_last_is_right)) == (4, 1)
    assert "trained on the first 4" in alone.source
    write(tmp_path, "train")
    assert mnist.load(tmp_path).accuracy(only_the_last_is_right) == 0.2


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"part": "train"}, "has no t10k-images"),
        ({"images": IMAGES[:-1]}, "length"),
        ({"images": b""}, "cut short"),
        ({"images": gzip.compress(IMAGES)[:-20]}, "cut short"),
        ({"images": b"<html>Not found</html>"}, "not an IDX file"),
        ({"labels": struct.pack(">2I", 0x801, 2**31)}, "limit"),
        ({"labels": struct.pack(">2IB", 0x801, 1, 1)}, "5 t10k images and 1 labels"),
        ({"labels": LABELS[:-1] + b"\x0a"}, "above 9"),
    ],
)
def test_a_bad_file_is_named(tmp_path, files, words):
    write(tmp_path, **files)
    with pytest.raises(InputError, match=words):
        mnist.load(tmp_path)


def test_a_failed_download_gives_labelled_noise_and_no_accuracy(monkeypatch, tmp_path):
    def offline(self):
        raise RuntimeError("Error downloading")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets.MNIST, "download", offline)
    digits = mnist.load()
    assert "synthetic" in digits.source
    assert digits.accuracy(torch.ones(10_000, 10)) is None


def test_a_download_is_read(monkeypatch, tmp_path):
    def online(self):
        for part in ("train", "t10k"):
            write(tmp_path / "hub/data/MNIST/raw", part)

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets.MNIST, "download", online)
    assert mnist.load().source == "the 5 MNIST test images"


def test_a_small_mlp_learns_real_digits(data):
    torch.manual_seed(0)
    digits, model = mnist.load(data / "mnist"), binary.MLP([256, 256])
    before = model.layers[1].weight.sign()
    mnist.train(model, digits, steps=160, lr=1e-3)
    with torch.no_grad():
        assert digits.accuracy(model(digits.images)) > 0.85
    assert not torch.equal(model.layers[1].weight.sign(), before)
