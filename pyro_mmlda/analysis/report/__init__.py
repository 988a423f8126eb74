"""One HTML page about a fit, with nothing in it to fetch or to run."""

from pyro_mmlda.analysis.report.page import write_report

__all__ = ["write_report"]
