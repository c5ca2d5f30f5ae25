"""Checks that a changed model still computes what the unchanged one does.

One differing token changes all that follow, so the texts can't be compared. Instead, each variant
is forced to generate the unchanged model's tokens, and the logits at each step are compared.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from benchlib.spec.workload import Workload
from benchlib.studies.generation.generator import Generator
from benchlib.studies.generation.language_model import Prompts


class _Example(NamedTuple):
    prompts: Prompts
    tokens: torch.Tensor
    logits: torch.Tensor


class Reference:
    """The unchanged model's tokens and logits for a few batches of prompts."""

    def __init__(self, unchanged: Generator, batches: Sequence[Prompts]) -> None:
        self._examples = []
        for prompts in batches:
            tokens = unchanged.tokens(prompts)
            self._examples.append(
                _Example(prompts, tokens, unchanged.forced_logits(prompts, tokens))
            )

    def checked_workload(
        self, variant: Generator, draw: Callable[[], Prompts], budget: float
    ) -> Workload:
        """Return the variant's workload, with an output that `same_logits` can check."""

        def output() -> dict[str, Any]:
            # benchlib checks that the output depends on the input, so the input of the last timed
            # call selects the example.
            prompts, tokens, _ = self._examples[variant.last_input_sum() % len(self._examples)]
            logits = variant.forced_logits(prompts, tokens)
            return {"logits": logits, "budget": budget, "strategy": variant.strategy}

        return variant.workload(draw, lambda: self._agreement(variant), output=output)

    def _agreement(self, variant: Generator) -> dict[str, Any]:
        prompts, tokens, expected = self._examples[0]
        actual = variant.forced_logits(prompts, tokens)
        found: dict[str, Any] = {
            "error": logit_error(expected, actual),
            "top_agreement": float((actual.argmax(-1) == expected.argmax(-1)).double().mean()),
        }
        if not variant.config.do_sample:  # random draws differ between devices
            differing = (variant.tokens(prompts) != tokens).any(0).nonzero()
            found["first_other_token"] = int(differing[0]) + 1 if len(differing) else None
        return found


def logit_error(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """Return the distance between the logits, relative to their spread, at the worst step.

    Both have the shape (batch, step, vocabulary).
    """
    expected, actual = (logits - logits.mean(-1, keepdim=True) for logits in (expected, actual))
    return float(((actual - expected).norm(dim=(0, 2)) / expected.norm(dim=(0, 2))).max())


def same_logits(expected: dict[str, Any], actual: dict[str, Any]) -> bool:
    """Check a variant's logits against the baseline's. Pass this as `check` to `measure`."""
    if actual["strategy"] != expected["strategy"]:
        raise AssertionError(
            f"it decodes by {actual['strategy']}, and the unchanged model by {expected['strategy']}"
        )
    error, budget = logit_error(expected["logits"], actual["logits"]), actual["budget"]
    if not error <= budget:  # NaN fails too
        raise AssertionError(
            f"its logits have an error of {error:.2g}, and error_budget is {budget:g}"
        )
    return True
