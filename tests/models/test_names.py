"""Every way to name a model. No test here reaches the real hub."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest
import small_models
import torch
from small_models import saved, transformers

from benchlib import InputError, models
from benchlib.calls.stopwatch import Stopwatch
from benchlib.machine.devices import Cpu
from benchlib.notebook import ModelName
from benchlib.notebook.values import as_argument, convert
from benchlib.studies.model import ChangeSet, Subject

NET = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(72, 10))

def fused(model, example_inputs):
    return model
"""


@pytest.fixture
def net(tmp_path, monkeypatch):
    (tmp_path / "my models").mkdir()
    (tmp_path / "my models/named_net.py").write_text(NET)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield "my models/named_net.py"
    sys.modules.pop("named_net", None)


def shapes(subject, batch=2):
    subject.check(batch)
    return {name: list(value.shape) for name, value in subject.inputs(batch).keywords.items()}


def test_a_text_model_gets_padded_texts_from_its_tokenizer(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "and", "a"]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    subject = Subject(saved(tmp_path / "my bert", small_models.bert(), tokenizer))
    assert shapes(subject, 16)["input_ids"] == [16, 64]
    given = subject.inputs(16).keywords
    assert given["input_ids"].max() < len(words) and not given["attention_mask"].all()
    assert (subject.name, subject.logits) == ("my bert", 0)
    assert subject.inputs_in_words(2) == "example texts"


def test_without_a_tokenizer_or_processor_the_config_gives_the_inputs(tmp_path):
    subject = Subject(saved(tmp_path / "t5", small_models.t5()), shape="9")
    assert subject.inputs_in_words(2) == "random inputs"
    text = shapes(subject)
    assert text == {"input_ids": [2, 9], "attention_mask": [2, 9], "decoder_input_ids": [2, 16]}
    image = Subject(saved(tmp_path / "vit", small_models.vit()), dtype="bfloat16")
    assert shapes(image) == {"pixel_values": [2, 3, 32, 32]}


def test_images_and_audio_come_from_their_processors(tmp_path):
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    image = Subject(saved(tmp_path / "vit", small_models.vit(), processor))
    assert shapes(image) == {"pixel_values": [2, 3, 32, 32]}
    assert image.inputs(2).keywords["pixel_values"].abs().max() <= 1
    extractor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=800)
    audio = Subject(saved(tmp_path / "audio", small_models.wav2vec2(), extractor))
    assert shapes(audio) == {"input_values": [2, 4000]}


def test_each_kind_of_classifier_trains_on_images_that_fit_it(net, tmp_path):
    pytest.importorskip("timm")
    names = f"{net}:build, timm/test_vit, test_resnet, {saved('a vit', small_models.vit())}"
    found = models.find_classifiers(convert("models", names, list[ModelName]), [8, 160, 32])
    assert list(found) == ["named_net.py:build", "timm/test_vit", "timm/test_resnet", "a vit"]
    assert [each.classes for each in found.values()] == [10, 1000, 1000, 3]
    for classifier, size in zip(found.values(), [8, 160, 32, 32], strict=True):
        workload = models.training(classifier.build("cpu"), *classifier.images(4, size, "cpu"))
        Stopwatch(workload, Cpu()).call()
        assert torch.isfinite(workload.output()["loss"])


def test_a_classifier_that_does_not_fit_gets_one_line(net):
    with pytest.raises(InputError, match="does not take images of size 224"):
        models.find_classifiers([f"{net}:build"])
    with pytest.raises(InputError, match="takes no images"):
        models.find_classifiers([saved("bert", small_models.bert())])


@pytest.mark.parametrize("others", ["", "all,", "all; "])
def test_a_path_in_a_list_may_hold_spaces(net, others):
    changes = convert("changes", f"{others}{net}:fused", list[str])
    assert ChangeSet(changes, {}).names == ["fused"]
    assert convert("changes", as_argument(changes), list[str]) == changes


def test_spaces_still_separate_what_is_no_path(net, tmp_path):
    (tmp_path / "own.py").touch()
    assert convert("changes", "all own.py:f", list[str]) == ["all", "own.py:f"]
    assert convert("changes", "no such/net.py:f", list[str]) == ["no such/net.py:f"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("./absent", "There is no folder"),
        ("my models", "has no config.json"),
        ("timm/resnet19", "Did you mean 'resnet18'"),
        ("timm/resnet18.no_such_weights", "no_such_weights"),
        ("", "not a valid model name"),
    ],
)
def test_a_wrong_name_gets_one_line(net, name, words):
    pytest.importorskip("timm")
    with pytest.raises(InputError, match=words) as caught:
        models.known_name(name)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("name", "package"), [("timm/resnet18", "timm"), ("a/b", "transformers")])
def test_a_missing_package_is_named(monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=f"pip install {package}$"):
        models.known_name(name)


def test_code_that_comes_with_a_model_is_not_run(tmp_path):
    config = {"model_type": "unheard_of", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="needs code of its own"):
        Subject(str(tmp_path))
    assert not (tmp_path / "ran").exists()


class EmptyHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.slow
@pytest.mark.parametrize(("offline", "words"), [("0", "has no model 'a/b'"), ("1", "be reached")])
def test_an_unknown_name_and_no_network_are_told_apart(tmp_path, offline, words):
    code = "import benchlib\ntry: benchlib.models.known_name('a/b')\n"
    code += "except benchlib.InputError as error: print(error)"
    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        thread = threading.Thread(target=hub.serve_forever)
        thread.start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "*"}
        variables |= {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": offline}
        try:
            said = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)
        finally:
            hub.shutdown()
            thread.join()
    assert words in said.decode() and len(said.splitlines()) == 1
