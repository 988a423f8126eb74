"""Pictures of a fit. Each function draws on `ax`, or on a new figure, and returns the axes."""

from pyro_mmlda.analysis.plots.categories import plot_confusion, plot_links
from pyro_mmlda.analysis.plots.features import plot_histograms, plot_positions, plot_top_features
from pyro_mmlda.analysis.plots.graph import plot_graph
from pyro_mmlda.analysis.plots.history import plot_growth, plot_training
from pyro_mmlda.analysis.plots.spaces import plot_topic_space, plot_variates

__all__ = [
    "plot_confusion",
    "plot_graph",
    "plot_growth",
    "plot_histograms",
    "plot_links",
    "plot_positions",
    "plot_top_features",
    "plot_topic_space",
    "plot_training",
    "plot_variates",
]
