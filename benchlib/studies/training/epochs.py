"""Predicts an epoch from its parts, and says what limits it."""

import pandas as pd

from benchlib import units

# Without a known length, this many batches stand for an epoch.
USUAL_EPOCH = 1000
# The loader or the step is the bottleneck if it takes this many times as long as the other.
_CLEARLY_LONGER = 1.5


def predict(table: pd.DataFrame, axis: str, batches: int) -> pd.DataFrame:
    """Predict each variant's time for an epoch of that many batches.

    An epoch is the part "start" once, plus the part "loop" for each further batch. The ends of its
    confidence interval are the sums of the parts' ends.
    """
    repeats = table["part"].map({"start": 1, "loop": batches - 1})
    unchanged_s = table.groupby("part")["mean_s"].transform("first")
    parts = pd.DataFrame(
        {
            "epoch_s": table["mean_s"],
            "epoch_low_s": table["low_s"],
            "epoch_high_s": table["high_s"],
            # The speed-ups bound a time relative to the baseline's. That is tighter than the
            # times' own intervals, because the variants were timed in turns.
            "relative_low_s": unchanged_s / table["speedup_high"],
            "relative_high_s": unchanged_s / table["speedup_low"],
        }
    ).astype(float)
    # An epoch's time is unknown unless both of its parts have a time.
    sums = parts.mul(repeats, axis=0).groupby(table[axis], sort=False).sum(min_count=2)
    baseline_s = sums["epoch_s"].iloc[0]
    epochs = sums[["epoch_s", "epoch_low_s", "epoch_high_s"]].assign(
        speedup=baseline_s / sums["epoch_s"],
        speedup_low=baseline_s / sums["relative_high_s"],
        speedup_high=baseline_s / sums["relative_low_s"],
    )
    epochs.loc[epochs.index[0], ["speedup_low", "speedup_high"]] = None
    return epochs.reset_index()


def waiting_share(parts: pd.DataFrame) -> float | None:
    """Return the fraction of the loop's time spent outside the step, or None if it is unclear.

    `parts` is indexed by the name of the part.
    """
    step = parts.loc["step"]
    return 1 - 1 / step["speedup"] if step["verdict"] == "faster" else None


def bottleneck_in_words(parts: pd.DataFrame) -> str:
    by_time = parts.loc[["step", "loader"]].sort_values("mean_s")
    quick, slow = by_time.iloc[0], by_time.iloc[1]
    loading, step = map(units.duration, parts["mean_s"][["loader", "step"]])
    limit = f"Loading a batch takes {loading}, and the training step takes {step}."
    if slow["mean_s"] > _CLEARLY_LONGER * quick["mean_s"]:
        part = "data loading" if slow.name == "loader" else "the training step"
        is_sure = slow["low_s"] > quick["high_s"]
        limit = f"The bottleneck {'is' if is_sure else 'may be'} {part}."
    if parts.loc["step", "verdict"] == "inconclusive":
        return f"{limit} The times are too noisy to tell whether the model waits for its data."
    if (waiting := waiting_share(parts)) is None:
        return f"{limit} The model does not measurably wait for its data."
    return (
        f"{limit} In the whole loop, a batch takes {units.duration(parts['mean_s']['loop'])}, of "
        f"which {step} is training. So the model waits for its data {waiting:.0%} of the time."
    )


def gain_in_words(epoch: pd.Series) -> str:
    gain = units.speedup(epoch["speedup"], epoch["speedup_low"], epoch["speedup_high"], "faster")
    return f"{units.duration(epoch['epoch_s'])}, which is {gain}"


def slower_settings_in_words(epochs: pd.DataFrame, own_workers: int = 0) -> str:
    """Describe the loader setting that makes an epoch longest, if it clearly does."""
    slower = epochs[epochs["speedup_high"] < 1]
    if slower.empty:
        return ""
    worst = slower.loc[slower["speedup"].idxmin()]
    return (
        f"With {worst['setting']}, an epoch takes {1 / worst['speedup'] - 1:.0%} longer than with "
        f"the unchanged loader, which has num_workers={own_workers}."
    )
