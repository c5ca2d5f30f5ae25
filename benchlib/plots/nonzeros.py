"""Plots of the sparsity patterns of matrices."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm

from benchlib.plots import canvas
from benchlib.plots.canvas import Plot

_PIXELS = 200  # along each side; finer dots would be lost at the size of a panel


@canvas.redrawable
def matrices(named: Mapping[str, Any]) -> Plot | None:
    """Plot the sparsity pattern of each matrix in a dict of names and torch tensors.

    Darker pixels hold more non-zeros.
    """
    if not named:
        return None
    figure, panels = canvas.new_figure("Non-zeros", len(named), 3.3, 3)
    for panel, (name, matrix) in zip(panels, named.items(), strict=True):
        rows, columns = matrix.shape
        indices = matrix.to_sparse_coo().coalesce().indices().cpu().numpy()
        bins = (min(rows, _PIXELS), min(columns, _PIXELS))
        counts = np.histogram2d(indices[0], indices[1], bins, [[0, rows], [0, columns]])[0]
        panel.imshow(
            np.ma.masked_equal(counts, 0), "Blues", LogNorm(0.03, max(1, counts.max())),
            extent=(0, columns, rows, 0), interpolation="nearest",
            aspect="equal" if 1 / 4 <= rows / columns <= 4 else "auto",
        )  # fmt: skip
        title = f"{name}\n{rows:,}×{columns:,}, {indices.shape[1]:,} non-zeros"
        panel.set_title(canvas.escape(title), fontsize=10)
        panel.spines[:].set_visible(True)
    return figure
