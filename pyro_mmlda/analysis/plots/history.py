"""How a fit went."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from pyro_mmlda.analysis.fit import Fit
from pyro_mmlda.analysis.plots.canvas import add_legend, axes_or_new, literal, open_frame, short
from pyro_mmlda.data.checks import check_name
from pyro_mmlda.models import sites
from pyro_mmlda.runtime.isolation import in_turn

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_DECISION_MARKERS = {"accept": "^", "refuse": "x", "remove": "v"}


@in_turn()
def plot_training(fit: Fit, modality: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw the log-likelihood of every modality by step, or only that of `modality`.

    Each Gibbs chain has its own line. Returns the axes.

    >>> plot_training(fit).figure.savefig("training.pdf")  # doctest: +SKIP
    """
    modalities = list(fit.structure_.widths)
    if modality is not None:
        check_name("modality", modality, modalities)
    history = fit.history_
    chains = [chain for _, chain in history.groupby("chain")] if "chain" in history else [history]
    ax = axes_or_new(ax, (6.4, 4.2) if modality is None else (2.8, 2.1))
    lines: dict[str, Artist] = {}
    for number, name in enumerate(modalities if modality is None else [modality]):
        column = f"log_likelihood/{sites.observation(name)}"
        for chain in chains:
            curve = chain.reindex(columns=["step", column]).dropna()
            marker = "o" if len(curve) == 1 else ""
            (lines[name],) = ax.plot(
                curve["step"], curve[column], color=f"C{number}", marker=marker, lw=1
            )
    ax.set(xlabel="step", ylabel="log-likelihood per row")
    if modality is None:
        add_legend(ax, lines)
    else:
        ax.set_title(short(modality), **literal())
    return open_frame(ax)


@in_turn()
def plot_growth(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw the number of topics or categories after each decision of an `RSBMMLDA`.

    Returns the axes.

    >>> plot_growth(fit).figure.savefig("growth.pdf")  # doctest: +SKIP
    """
    decisions = growth_decisions(fit)
    if decisions.empty:
        raise ValueError("This fit made no decision about its size, as an RSBMMLDA does.")
    ax = axes_or_new(ax)
    entries: dict[str, Artist] = {}
    turns = decisions.groupby("level").cumcount() + 1
    for level, own in decisions.groupby("level", sort=False):
        (entries[str(level)],) = ax.step(turns[own.index], own["size"], where="post")
    for decision, made in decisions.groupby("decision"):
        marker = _DECISION_MARKERS[str(decision)]
        entries[f"({decision})"] = ax.scatter(
            turns[made.index], made["size"], s=18, color="0.2", marker=marker, zorder=3
        )
    ax.set(xlabel="decision", ylabel="number of topics or categories")
    ax.locator_params(integer=True, min_n_ticks=1)
    add_legend(ax, entries)
    return open_frame(ax)


def growth_decisions(fit: Fit) -> pd.DataFrame:
    stages = fit.history_.reindex(columns=["stage"])["stage"]
    return fit.history_[stages == "growth"]
