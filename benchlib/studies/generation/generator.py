"""Calls `generate`: to time it, and to read the logits behind its tokens."""

import time
from collections.abc import Callable
from typing import Any

import torch

from benchlib.errors import Unsupported
from benchlib.machine.global_state import GlobalState
from benchlib.spec.workload import TwoPartCall
from benchlib.studies.generation.decoding import cache_in_words, strategy_in_words
from benchlib.studies.generation.language_model import Prompts

# A function of the network, the prompts, and keyword arguments for the network's `generate`.
Generate = Callable[..., Any]


class Generator:
    """One network with its decoding settings, which a trial call on `example` resolves."""

    def __init__(self, generate: Generate, network: Any, example: Prompts) -> None:
        if hasattr(network, "_orig_mod"):
            raise Unsupported(
                "torch.compile(model) has no effect on generate. Compile model.forward instead."
            )
        self._generate, self._network = generate, network
        self.config = self._call(example, custom_generate=_return_config)
        self.strategy = strategy_in_words(self.config)
        self._has_beams = (self.config.num_beams or 1) > 1
        self._watch, self._last_ids = _FirstToken(), example.input_ids

    def workload(
        self,
        draw: Callable[[], Prompts],
        details: Callable[[], dict[str, Any]] = dict,
        **options: Any,
    ) -> TwoPartCall:
        """Return a workload that calls `generate` on prompts from `draw`.

        The whole call runs as the first phase. Its time is then split at the first token.
        """
        device = self._network.device
        return TwoPartCall(
            phases={"first_token": self._timed_call, "next_tokens": lambda: None},
            first_part_s=lambda: self._watch.seconds,
            inputs=lambda: tuple(draw().to(device)),
            details=lambda: self._describe() | details(),
            **options,
        )

    def tokens(self, prompts: Prompts, seed: int = 0) -> torch.Tensor:
        """Generate, and return the new tokens of each prompt's best sequence."""
        state = GlobalState()
        torch.manual_seed(seed)
        try:
            made = self._new_tokens(self._call(prompts), prompts)
        finally:
            state.restore()
        return _first_of_each(made, prompts).cpu()

    def forced_logits(self, prompts: Prompts, tokens: torch.Tensor) -> torch.Tensor:
        """Return the logits at each step when `generate` is forced to choose these tokens."""
        forcing = _Forcing(tokens, self._tokens_before(prompts))
        options = {"output_logits": True, "return_dict_in_generate": True}
        logits = self._call(prompts, logits_processor=[forcing], **options).logits
        return _first_of_each(torch.stack(logits, 1), prompts).float().cpu()

    def cache_bytes(self, prompts: Prompts) -> int:
        """Return the size of the key-value cache at the end of a call."""
        output = self._call(prompts, return_dict_in_generate=True)
        names = ("cache", "past_key_values")  # the name depends on the version of transformers
        cache: Any = next((value for name, value in output.items() if name in names), None)
        caches = [cache]
        if hasattr(cache, "cross_attention_cache"):  # an encoder-decoder has two
            caches = [cache.self_attention_cache, cache.cross_attention_cache]
        layers = [layer for each in caches for layer in getattr(each, "layers", ())]
        held = (getattr(layer, name, None) for layer in layers for name in ("keys", "values"))
        return sum(tensor.nbytes for tensor in held if isinstance(tensor, torch.Tensor))

    def last_input_sum(self) -> int:
        """Return the sum of the token ids in the last timed call's prompts."""
        return int(self._last_ids.sum())

    def _timed_call(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        self._watch, self._last_ids = _FirstToken(), input_ids
        prompts = Prompts(input_ids, attention_mask)
        # Beam search takes no streamer.
        hook = (
            {"stopping_criteria": [self._watch]} if self._has_beams else {"streamer": self._watch}
        )
        return self._new_tokens(self._call(prompts, **hook), prompts)

    def _call(self, prompts: Prompts, **options: Any) -> Any:
        try:
            return self._generate(self._network, prompts.to(self._network.device), **options)
        except ValueError as error:
            if "batch_size = 1" not in str(error):
                raise
            raise Unsupported("Speculative decoding takes only a batch of 1.") from None

    def _tokens_before(self, prompts: Prompts) -> int:
        """Return how many tokens precede the new ones: the prompt, or a decoder's start token."""
        return 1 if self._network.config.is_encoder_decoder else prompts.input_ids.shape[1]

    def _new_tokens(self, output: Any, prompts: Prompts) -> torch.Tensor:
        made = getattr(output, "sequences", output)[:, self._tokens_before(prompts) :]
        if made.shape[1] != (wanted := self.config.max_new_tokens):
            raise RuntimeError(f"generate returned {made.shape[1]} new tokens instead of {wanted}.")
        return made

    def _describe(self) -> dict[str, Any]:
        parts = [self.strategy]
        if self._watch.has_speculated:
            parts.append("speculation")
        if cache := cache_in_words(self.config):
            parts.append(cache)
        return {
            "decoding": " and ".join(parts),
            "speculates": self._watch.has_speculated,
            "texts_per_prompt": self.config.num_return_sequences or 1,
        }


def _return_config(model: Any, input_ids: torch.Tensor, generation_config: Any, **_: Any) -> Any:
    """Stand in for the decoding loop, and return the settings that `generate` has resolved."""
    return generation_config


def _first_of_each(rows: torch.Tensor, prompts: Prompts) -> torch.Tensor:
    """Return each prompt's first row. With beams or several texts, a prompt has several rows."""
    return rows[:: len(rows) // len(prompts.input_ids)]


class _FirstToken:
    """Records when the first token reaches the host, as a streamer or a stopping criterion."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.has_speculated = False
        self._has_seen_prompt = False
        self._start = time.perf_counter()

    def put(self, tokens: torch.Tensor) -> None:
        """As a streamer, receive first the prompt and then the tokens of each step."""
        if self._has_seen_prompt and not self.seconds:
            self.seconds = time.perf_counter() - self._start
            self.has_speculated = tokens.dim() > 1  # a step can then give several tokens
        self._has_seen_prompt = True

    def end(self) -> None:
        pass

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        """As a stopping criterion, run after each step, and stop no sequence."""
        if not self.seconds:
            input_ids[0, -1].item()  # this waits for a GPU
            self.seconds = time.perf_counter() - self._start
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


class _Forcing:
    """A logits processor that leaves only one token to choose at each step."""

    def __init__(self, tokens: torch.Tensor, start: int) -> None:
        self._tokens, self._start = tokens, start

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        # Speculation may look one step past the end.
        step = min(input_ids.shape[1] - self._start, self._tokens.shape[1] - 1)
        wanted = self._tokens[:, step].repeat_interleave(len(scores) // len(self._tokens))
        # The other tokens get a tiny probability. With zero, beam sampling would fail, because it
        # draws several different tokens.
        forced = torch.full_like(scores, -80.0)
        return forced.scatter(1, wanted[:, None].to(scores.device), 0.0)
