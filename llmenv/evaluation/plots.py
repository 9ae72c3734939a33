"""Rates and ratings as charts, with their intervals."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from os.path import commonprefix
from typing import Any

from llmenv.common.quoting import svg_url
from llmenv.common.statistics import Estimate
from llmenv.evaluation.summary import Measure

_INK, _FAINT = "#30343a", "#e3e5e8"
_STYLE: dict[Any, object] = {
    "font.size": 9,
    "font.family": "sans-serif",
    "svg.fonttype": "none",
    "svg.hashsalt": "llmenv",  # The same results give the same page.
    "text.parse_math": False,  # Labels come from files, so they must not be read as TeX.
    "text.usetex": False,
}


def bar_chart(rows: Sequence[Measure], color: str) -> str:
    """An SVG image, as a data URL, with one bar for each rate."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure  # Without pyplot, no window opens and no backend is chosen.
    from matplotlib.ticker import PercentFormatter

    values = [row.statistic.value or 0 for row in rows]
    ends = [row.statistic.interval or (0, 0) for row in rows]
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
    return svg_url(image.getvalue())


def rating_chart(players: Mapping[str, Estimate], rungs: Mapping[str, float], kind: str) -> bytes:
    """A `png` or `svg` image of the `players` from left to right. The models of one folder are joined by a line."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rated = {name: each for name, each in players.items() if each.value is not None and each.interval}
    folder = commonprefix(list(rated)).rpartition("/")[0] if len(rated) > 1 else ""
    folder = "" if ":" in folder else folder
    with rc_context(_STYLE):
        figure = Figure(figsize=(7.5, 4.2), layout="constrained")
        axes, places = figure.subplots(), range(len(rated))
        for elo in rungs.values():
            axes.axhline(elo, color=_FAINT, zorder=1)
        axes.secondary_yaxis("right").set_yticks(list(rungs.values()), [name[-28:] for name in rungs], color="#626a73")
        ends = [each.interval or (0, 0) for each in rated.values()]
        axes.vlines(places, [low for low, _ in ends], [high for _, high in ends], color=_INK, linewidth=1)
        axes.plot(places, [each.value or 0 for each in rated.values()], "o-" if folder else "o", color="#2f76b5")
        labels = [name.removeprefix(f"{folder}/" if folder else "")[-32:] for name in rated]
        axes.set_xticks(places, labels, rotation=20, horizontalalignment="right")
        axes.set(xlim=(-0.5, max(1, len(rated)) - 0.5), ylabel="Elo above random", title=folder)
        image = BytesIO()
        figure.savefig(image, format=kind, dpi=130, metadata={"Date": None}, facecolor="white")
    return image.getvalue()
