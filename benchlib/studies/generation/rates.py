"""The figures that follow from the times of generation, and the sentences about them."""

import pandas as pd

from benchlib import units
from benchlib.report import claims
from benchlib.report.phrases import speedup, with_interval
from benchlib.results.run_data import RunData


def with_rates(table: pd.DataFrame, batch: pd.Series | int, new_tokens: int) -> pd.DataFrame:
    """Add `tokens_per_second`, summed over the batch and excluding the first token.

    With speculative decoding, the first step gives an unknown number of tokens. If any row uses it,
    all rates in the table are those of whole calls.
    """
    mean, low, high = "next_tokens_s", "next_tokens_low_s", "next_tokens_high_s"
    tokens = new_tokens - 1
    if _speculates(table):
        mean, low, high = "mean_s", "low_s", "high_s"
        tokens = new_tokens
    known = table.reindex(columns=[mean, low, high, "texts_per_prompt"]).astype(float)
    count = tokens * batch * known["texts_per_prompt"]
    return table.assign(
        tokens_per_second=count / known[mean],
        tokens_per_second_low=count / known[high],
        tokens_per_second_high=count / known[low],
    )


def _speculates(table: pd.DataFrame) -> bool:
    return "speculates" in table and bool(table["speculates"].eq(True).any())


def with_memory_shares(
    table: pd.DataFrame, run: RunData, step_bytes: int, new_tokens: int
) -> pd.DataFrame:
    """Add the cache's share of the memory, and the share of the bandwidth that decoding uses.

    A column is left out if it can't be computed. Speculation hides the number of steps.
    """
    if "held_bytes" in table:  # memory is measured only on Linux and on CUDA
        total_bytes = table["held_bytes"] + table["peak_bytes"]
        table = table.assign(cache_share=table["cache_bytes"] / total_bytes)
    if _speculates(table) or not run.ceilings:
        return table
    (ceilings,) = run.ceilings.values()
    step_s = table["next_tokens_s"] / (new_tokens - 1)
    bytes_per_s = (step_bytes + table["cache_bytes"]) / step_s
    return table.assign(bandwidth_share=bytes_per_s / ceilings.bandwidth(step_bytes))


def times_in_words(rows: pd.DataFrame) -> str:
    """Describe the first row's time to the first token, and its rate of tokens."""
    row = rows.iloc[0]
    rate = with_interval(row, "tokens_per_second", "tokens/s")
    rest = f"a whole call gives {rate}" if _speculates(rows) else f"the next ones come at {rate}"
    return f"the first token takes {with_interval(row, 'first_token_s')}, and {rest}"


def best_change(trials: pd.DataFrame) -> pd.Series | None:
    """Return the faster change whose speed-up has the highest lower bound, if there is one."""
    faster = trials[trials["verdict"] == "faster"]
    return None if faster.empty else faster.loc[faster["speedup_low"].idxmax()]


def changes_in_words(trials: pd.DataFrame) -> str:
    if (best := best_change(trials)) is not None:
        return f"With the change {best['change']}, a whole call is {speedup(best)}."
    timed = trials[1:].query("status == 'ok'")["change"]
    if timed.empty:
        return "None of the changes could be timed."
    slower = trials[trials["verdict"] == "slower"].sort_values("speedup")
    losses = [f"{1 / row.speedup - 1:.0%} longer with {row.change}" for row in slower.itertuples()]
    sentences = ["None of the options that were tried makes a call clearly faster."]
    if losses:
        sentences.append(f"A call takes {units.listed(losses)}.")
    if others := [name for name in timed if name not in set(slower["change"])]:
        sentences.append(f"There is no clear difference with {units.listed(others, last='or')}.")
    return " ".join(sentences)


def batch_gain_in_words(results: pd.DataFrame) -> str:
    """Describe what the best batch size gains over the smallest, at the first prompt length."""
    rows = results[results["prompt"] == results["prompt"].iloc[0]].sort_values("batch")
    if len(rows) < 2:
        return ""
    smallest = rows.iloc[0]
    leaders = claims.highest(rows, rows["tokens_per_second"])
    if rows.index[0] in leaders:
        return f"No larger batch gives clearly more tokens/s than batch {smallest['batch']}."
    best = rows.loc[leaders[0]]
    gain = best["tokens_per_second"] / smallest["tokens_per_second"]
    return (
        f"A larger batch helps: batch {best['batch']} gives {gain:.1f} times as many tokens/s as "
        f"batch {smallest['batch']}."
    )
