"""A topic model's posterior, for ArviZ."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_mmlda.analysis import export
from pyro_mmlda.analysis.labels import topic_labels
from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.structure import positive_integer
from pyro_mmlda.estimators.base import reads_fit
from pyro_mmlda.estimators.topic_estimator import TopicEstimator
from pyro_mmlda.mcmc.nuts import run_nuts
from pyro_mmlda.mcmc.sampling import Draws, Sampling


class BayesianEstimator(TopicEstimator):
    """Subclasses say how to draw from their posterior, and when leave-one-out is valid."""

    @reads_fit
    def to_arviz(
        self,
        X: Any,
        *,
        groups: Iterable[str] | None = None,
        rows: Any = slice(None),
        n_draws: int | None = None,
        max_bytes: int = export.MAX_BYTES,
    ) -> Any:
        """The posterior for `X`, or for some `rows` of it, with at most `n_draws` in a chain.

        By default it has every group that is valid. It has a log_likelihood only where `az.loo`
        may be used on it; asking for one elsewhere raises with the reason.
        """
        data = self._labelled(X)
        chosen = self._groups(groups, self._why_no_loo(data, refitted=False))
        if n_draws is not None:
            positive_integer("n_draws", n_draws)
        data = data[rows]
        with self._isolated_draws():
            self._check_size(data, self._n_exported_draws(n_draws), chosen, max_bytes)
            batch = self._batcher(data).whole()
            draws = self._posterior(batch, n_draws, "sample_stats" in chosen)
            return self._export(data, batch, draws, chosen, max_bytes)

    @reads_fit
    def nuts(
        self,
        X: Any,
        sampling: Sampling = Sampling(),
        *,
        groups: Iterable[str] | None = None,
        max_bytes: int = export.MAX_BYTES,
    ) -> Any:
        """Run NUTS over every latent site, starting from this fit. Returns as `to_arviz` does."""
        data = self._labelled(X)
        sampling.check_for_nuts()
        chosen = self._groups(groups, self._why_no_loo(data, refitted=True))
        with self._isolated_draws():
            self._check_size(data, sampling.chains * sampling.draws, chosen, max_bytes)
            batch = self._batcher(data).whole()
            starts = [
                {name: value.double() for name, value in start.items()}
                for start in self._nuts_starts(batch, sampling.chains)
            ]
            # The integrator's energy is a sum over all rows, too coarse in single precision.
            model = copy.deepcopy(self.model_).double().requires_grad_(False)
            precise = replace(self._batcher(data), dtype=torch.float64, sparse=False).whole()
            draws = run_nuts(model, precise, sampling, starts)
            draws = replace(draws, latents={name: x.float() for name, x in draws.latents.items()})
            self._align(draws)
            return self._export(data, batch, draws, chosen, max_bytes)

    def _n_exported_draws(self, n_draws: int | None) -> int:
        """The number of draws, over all chains, that `_posterior` will give."""
        raise NotImplementedError

    def _posterior(self, batch: Batch, n_draws: int | None, with_stats: bool) -> Draws:
        raise NotImplementedError

    def _nuts_starts(self, batch: Batch, n_chains: int) -> list[dict[str, Tensor]]:
        raise NotImplementedError

    def _why_no_loo(self, data: MultimodalData, refitted: bool) -> str | None:
        raise NotImplementedError

    def _row_log_likelihood(self, draws: Draws, batch: Batch) -> Tensor:
        """(chains, draws, rows), with each row's own latents integrated out."""
        raise NotImplementedError

    def _align(self, draws: Draws) -> None:
        """Number the categories and topics of new draws as the fit does, if they can differ."""

    def _labelled(self, X: Any) -> MultimodalData:
        data = self._check(X)
        if data.index is None:
            data.index = pd.RangeIndex(len(data))
        return data

    def _groups(self, groups: Iterable[str] | None, why_no_loo: str | None) -> list[str]:
        chosen = export.resolve_groups(groups)
        if why_no_loo and groups is not None and "log_likelihood" in chosen:
            raise ValueError(
                f"A log_likelihood would mislead az.loo here, because {why_no_loo}. "
                "Use compare(fits, held_out), or score_samples."
            )
        return [group for group in chosen if group != "log_likelihood" or not why_no_loo]

    def _check_size(
        self, data: MultimodalData, n_draws: int, groups: list[str], max_bytes: int
    ) -> None:
        if not len(data):
            raise ValueError("There are no rows to export.")
        probe = self._batcher(data).take(np.arange(1))
        export.check_size(self.model_, probe, len(data), n_draws, groups, max_bytes)

    def _export(
        self, data: MultimodalData, batch: Batch, draws: Draws, groups: list[str], max_bytes: int
    ) -> Any:
        scores = self._row_log_likelihood(draws, batch) if "log_likelihood" in groups else None
        labels = topic_labels(self.structure_, self.schema_, data.index)
        return export.to_arviz(
            self.model_,
            batch,
            draws,
            groups,
            labels=labels,
            row_log_likelihood=scores,
            max_bytes=max_bytes,
        )
