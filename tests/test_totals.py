"""The distribution of row totals, and ranking tokens against counts with it."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch import nn

from pyro_mmlda import Likelihood, MultimodalData, compare, load
from pyro_mmlda.data.totals import RowTotals


def summary_of(totals):
    return RowTotals.of("x", MultimodalData(np.asarray(totals, float)[:, None]))


@pytest.mark.parametrize(
    "parts",
    [
        [stats.randint(3000, 3001)],
        [stats.poisson(2)],
        [stats.nbinom(1.5, 0.005)],
        [stats.randint(0, 1), stats.poisson(15), stats.poisson(100)],
    ],
    ids=["constant", "short", "heavy tail", "groups and zeros"],
)
def test_totals_are_predicted_nearly_as_well_as_by_the_truth(parts):
    rng = np.random.default_rng(0)
    train, new = (np.concatenate([x.rvs(2000, random_state=rng) for x in parts]) for _ in "ab")
    summary, truth = summary_of(train), np.log(np.mean([x.pmf(new) for x in parts], 0))
    assert len(summary.quantiles) == 512
    assert abs(np.mean(truth - summary.log_prob(new))) < 0.04
    assert np.exp(summary.log_prob(np.arange(6000))).sum() == pytest.approx(1, abs=1e-3)
    assert summary.log_prob(np.array([0, 10**6])).min() > -40


def test_joined_summaries_weigh_their_rows():
    joined = summary_of([10] * 3000).joined(summary_of([0] * 1000)).joined(summary_of([50] * 1000))
    found = np.exp(joined.log_prob(np.array([0, 10, 50])))
    np.testing.assert_allclose(found, [0.2, 0.6, 0.2], atol=0.005)


class NegativeBinomial(Likelihood):
    def setup(self, start):
        self.log_means = nn.Parameter((start.means + 0.1).log())
        self.log_shape = nn.Parameter(torch.ones(start.means.shape[1]))

    def forward(self, proportions, totals):
        logits = (proportions @ self.log_means.exp()).log() - self.log_shape
        return dist.NegativeBinomial(self.log_shape.exp(), logits=logits).to_event(1)


@pytest.mark.parametrize("truth", ["tokens", "counts"])
def test_compare_finds_the_planted_likelihood(deep, truth):
    rng = np.random.default_rng(0)
    means = rng.dirichlet(np.ones(10), 2)[rng.integers(2, size=200)]
    if truth == "tokens":
        X = rng.multinomial(rng.choice([0, 20, 80], 200), means)
    else:
        X = rng.negative_binomial(2, 2 / (2 + 60 * means))
    options = {"tokens": "mixture", "counts": NegativeBinomial()}
    fits = {kind: deep(2, likelihoods=x).fit(X[:140]) for kind, x in options.items()}
    table = compare(fits, X[140:])
    assert table.index[0] == truth
    assert table["elpd_diff"].iloc[1] > 3 * table["dse"].iloc[1]


def of_counts(modality="x"):
    """A stand-in for a fit of counts, which scores every row 0."""
    schema = SimpleNamespace(kinds={modality: "counts"}, encodings={})
    return SimpleNamespace(schema_=schema, score_samples=lambda X: np.zeros(len(X)))


def test_the_totals_are_those_of_all_training_rows_and_survive_saving(deep, tmp_path):
    rng, missing = np.random.default_rng(0), np.full((30, 2), np.nan)
    fit = deep(2).fit(np.vstack([rng.multinomial([4] * 50 + [0] * 20, [0.5, 0.5]), missing]))
    fit.partial_fit(rng.multinomial(9, [0.5, 0.5], 30)).save(tmp_path / "model")
    fits = {"tokens": load(tmp_path / "model"), "counts": of_counts()}
    held_out = np.array([[1, 3], [0, 0], [0, 0], [9, 0], [np.nan, np.nan]])
    added = compare(fits, held_out).loc["tokens", "elpd"] - fit.score_samples(held_out).sum()
    assert added == pytest.approx(np.log([0.5, 0.2, 0.2, 0.3]).sum(), abs=0.05)
    with pytest.raises(ValueError, match="only on whole numbers"):
        compare(fits, held_out / 2)


def test_a_model_of_format_1_does_not_know_its_totals():
    path = Path(__file__).parent / "saved" / "v1-deep.safetensors"
    rows = np.tile(json.loads(path.with_suffix(".json").read_text())["X"]["m1"], (2, 1))
    with pytest.raises(ValueError, match=r"format 1.*Fit it again"):
        compare({"old": load(path), "counts": of_counts("m1")}, {"m1": rows})
