import functools
import time
import types

import pandas as pd
import pytest
import small_models
import torch

import benchlib
from benchlib import InputError
from benchlib.calls.stopwatch import Stopwatch
from benchlib.machine.devices import Cpu
from benchlib.studies.generation import (
    Generator,
    LanguageModel,
    Reference,
    rates,
    read_decoding,
    same_logits,
)

TOKENS = 5


def generate(network, given, **hooks):
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    return network.generate(**given._asdict(), **lengths, **hooks)


def configured(subject, **settings):
    network = subject.copy_on("cpu")
    network.generation_config.update(**settings)
    return network


def one_call(subject, network, batch=1):
    draw = functools.partial(subject.draw_prompts, 6, batch)
    workload = Generator(generate, network, draw()).workload(draw)
    return workload.steps[0](*draw()), workload


@pytest.mark.parametrize("model", [small_models.llama, small_models.t5])
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "greedy search"),
        ({"do_sample": True, "top_p": 0.9}, "sampling (top_k 50, top_p 0.9)"),
        ({"num_beams": 3}, "beam search with 3 beams"),
        ({"num_beams": 2, "do_sample": True, "top_k": 0}, "beam sampling with 2 beams"),
        ({"prompt_lookup_num_tokens": 2}, "greedy search and speculation"),
        ({"cache_implementation": "static"}, "greedy search and the static cache"),
        ({"use_cache": False}, "greedy search and no cache"),
    ],
)
def test_the_generation_config_is_followed_named_and_checked(model, settings, words):
    subject = LanguageModel(model, "float32")
    batch = 1 if "speculation" in words else 2
    network = configured(subject, **settings)
    tokens, workload = one_call(subject, network, batch)
    assert tokens.shape == (batch, TOKENS)
    assert workload.details()["decoding"] == words and workload.first_part_s() > 0

    prompts = subject.draw_prompts(6, batch)
    forced = torch.randint(3, 64, (batch, TOKENS))
    logits = Generator(generate, network, prompts).forced_logits(prompts, forced)
    if subject.has_encoder:
        expected = subject.network(**prompts._asdict(), labels=forced).logits
    else:
        expected = subject.network(torch.cat([prompts.input_ids, forced], 1)).logits[:, 5:-1]
    torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-4)


def test_an_assistant_that_a_factory_adds_is_used():
    def with_assistant():
        model = small_models.llama()
        model.generate = functools.partial(model.generate, assistant_model=small_models.llama())
        return model

    subject = LanguageModel(with_assistant, "float32")
    assert one_call(subject, subject.network)[1].details()["speculates"]
    with pytest.raises(benchlib.Unsupported, match="batch of 1"):
        one_call(subject, subject.network, batch=2)


@pytest.mark.parametrize("beams", [1, 2])
def test_the_encoder_counts_towards_the_first_token(tmp_path, monkeypatch, beams):
    subject = LanguageModel(small_models.saved(tmp_path, small_models.bart()), "float32")
    network, now = configured(subject, num_beams=beams), [0.0]
    for part, seconds in ((network.get_encoder(), 100), (network.get_decoder(), 1)):
        part.register_forward_hook(lambda *_, s=seconds: now.append(now[-1] + s))
    monkeypatch.setattr(time, "perf_counter", lambda: now[-1])
    workload, prompts = one_call(subject, network)[1], subject.draw_prompts(6, 1)
    workload.phases["first_token"] = functools.partial(workload.steps[0], *prompts)
    assert Stopwatch(workload, Cpu(), clock=time.perf_counter).call()[0] == [101, TOKENS - 1]


def test_a_variant_that_decodes_in_another_way_is_a_mismatch():
    subject = LanguageModel(small_models.llama, "float32")
    prompts = subject.draw_prompts(6, 1)
    reference = Reference(Generator(generate, subject.network, prompts), [prompts])

    def output(**settings):
        variant = Generator(generate, configured(subject, **settings), prompts)
        return reference.checked_workload(variant, lambda: prompts, 1e-3).output()

    assert same_logits(output(num_beams=2), output(num_beams=2, use_cache=False))
    with pytest.raises(AssertionError, match="decodes by greedy search"):
        same_logits(output(num_beams=2), output())


def test_the_users_own_model_stays_as_it_is():
    own = small_models.llama()
    for model in (own, lambda: own):
        assert LanguageModel(model, "bfloat16").network.dtype == torch.bfloat16
    assert own.dtype == torch.float32 and own.training and own.lm_head.weight.requires_grad


def test_what_can_not_generate_gets_one_line(tmp_path):
    with pytest.raises(InputError, match="does not generate text"):
        LanguageModel(small_models.saved(tmp_path, small_models.bert()), "float32")
    with pytest.raises(InputError, match="not a transformers model"):
        LanguageModel("resnet18", "float32")
    with pytest.raises(InputError, match="exceed the 2,048 positions"):
        LanguageModel(small_models.llama, "float32").require_room([2040], 9)


def test_options_of_decoding():
    assert read_decoding(["do_sample=True", "top_p=0.9"]) == {"do_sample": True, "top_p": 0.9}
    for entry, words in [("beams=4", "num_beams"), ("top_k", "like"), ("max_length=3", "new_tok")]:
        with pytest.raises(InputError, match=words):
            read_decoding([entry])


@pytest.mark.parametrize(("speculates", "rate"), [(False, 2 * 3 * 4 / 2), (True, 2 * 3 * 5 / 10)])
def test_the_rate_counts_all_texts_and_with_speculation_the_whole_call(speculates, rate):
    row = {"next_tokens_s": 2, "mean_s": 10, "texts_per_prompt": 3, "speculates": speculates}
    assert rates.with_rates(pd.DataFrame([row]), 2, TOKENS).tokens_per_second[0] == rate


def test_one_case_does_not_enlarge_the_static_cache_of_the_next():
    subject = LanguageModel(small_models.llama, "float32")
    subject.network.generation_config.cache_implementation = "static"
    sizes = []
    for length in (4, 40, 4):
        prompts = subject.draw_prompts(length, 1)
        sizes.append(Generator(generate, subject.on("cpu"), prompts).cache_bytes(prompts))
    assert sizes[0] == sizes[2] < sizes[1]


def test_a_step_reads_only_the_experts_that_it_uses():
    transformers = pytest.importorskip("transformers")

    def step_bytes(used):
        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(num_experts_per_tok=used, **sizes, **heads)
        return LanguageModel(
            lambda: transformers.MixtralForCausalLM(config), "float32"
        ).step_bytes()

    assert step_bytes(3) - step_bytes(2) == 3 * 8 * 16 * 4


def test_an_option_of_decoding_may_have_an_exponent():
    options = read_decoding(["epsilon_cutoff=3e-4", "cache_implementation=static"])
    assert options == {"epsilon_cutoff": 3e-4, "cache_implementation": "static"}


def test_a_run_without_memory_or_ceilings_gets_no_shares():
    table = pd.DataFrame([{"next_tokens_s": 2, "cache_bytes": 8, "peak_bytes": None}])
    run = types.SimpleNamespace(ceilings={})
    assert rates.with_memory_shares(table, run, 100, TOKENS).equals(table)
