"""Rates as bar charts with their intervals."""

from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from typing import Any

from llmenv.evaluation.summary import Row

_INK, _FAINT = "#30343a", "#e3e5e8"
_STYLE: dict[Any, object] = {
    "font.size": 9,
    "font.family": "sans-serif",
    "svg.fonttype": "none",
    "svg.hashsalt": "llmenv",  # The same results give the same page.
    "text.parse_math": False,  # Labels come from files, so they must not be read as TeX.
    "text.usetex": False,
}


def bar_chart(rows: Sequence[Row], color: str) -> str:
    """An SVG image, as a data URL, with one bar for each rate."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure  # Without pyplot, no window opens and no backend is chosen.
    from matplotlib.ticker import PercentFormatter

    values = [row.measure.value or 0 for row in rows]
    ends = [row.measure.interval or (0, 0) for row in rows]
    with rc_context(_STYLE):
        figure = Figure(figsize=(4.8, 0.45 + 0.25 * len(rows)), layout="constrained")
        axes, places = figure.subplots(), range(len(rows))
        axes.barh(places, values, height=0.66, color=color, zorder=2)
        axes.hlines(places, [low for low, _ in ends], [high for _, high in ends], color=_INK, linewidth=1, zorder=3)
        axes.set_yticks(places, [row.label for row in rows])
        axes.set(xlim=(0, min(1.0, 1.05 * max(0.05, *(high for _, high in ends)))), ylim=(len(rows) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
        axes.grid(axis="x", color=_FAINT)
        numbers = axes.secondary_yaxis("right")
        numbers.set_yticks(places, [f"{row.value} of {row.total}" for row in rows])
        for each in (axes, numbers):
            each.tick_params(length=0, labelcolor=_INK)
            each.spines[:].set_visible(False)
        image = BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None}, facecolor="white")
    return f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"
