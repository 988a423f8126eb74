import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from pyro.infer import MCMC
from scipy import stats
from scipy.special import gammaln
from sklearn.exceptions import ConvergenceWarning

from pyro_mmlda import Concept, GibbsKernel, GibbsMMLDA, Priors, Sampling, matched_accuracy
from pyro_mmlda.datasets import make_planted
from pyro_mmlda.kernels.assignments import assign
from pyro_mmlda.kernels.dirichlets import draw_gammas
from pyro_mmlda.mcmc import matching, sweeps
from pyro_mmlda.mcmc.matching import renumber

PRIORS = Priors(alpha=0.6, alpha_c=0.3, beta=0.4)
BRIEF = Sampling(warmup=10, draws=10)
# Modality "w" belongs to both concepts.
TINY = {"a": np.array([[2, 0], [0, 1]]), "w": np.array([[1, 0], [0, 1]])}
TINY_CONCEPTS = {"p": Concept(2, ["a", "w"]), "q": Concept(1, ["w"])}


def dirichlet_evidence(counts, prior):
    size = counts.shape[1] * prior
    per_row = (gammaln(counts + prior) - gammaln(prior)).sum(1)
    return (per_row + gammaln(size) - gammaln(counts.sum(1) + size)).sum()


def exact_posterior():
    """The probability of each (rows x topics counts, categories x features counts of "a")."""
    tokens = [
        (m, d, w) for m, x in TINY.items() for (d, w), n in np.ndenumerate(x) for _ in range(n)
    ]
    # Categories 0 and 1 are those of "p"; 2 is the only one of "q", whose psi is always 1.
    choices = [itertools.product(range(2), range(2 if m == "a" else 3)) for m, _, _ in tokens]
    posterior = Counter()
    for assignment in itertools.product(*choices):
        topics, links = np.zeros((2, 2)), np.zeros((2, 3))
        features = {"a": np.zeros((2, 2)), "w": np.zeros((3, 2))}
        for (modality, row, word), (topic, category) in zip(tokens, assignment, strict=True):
            topics[row, topic] += 1
            links[topic, category] += 1
            features[modality][category, word] += 1
        log_joint = dirichlet_evidence(topics, 0.6) + dirichlet_evidence(links[:, :2], 0.3)
        log_joint += sum(dirichlet_evidence(counts, 0.4) for counts in features.values())
        posterior[label_free(topics, features["a"])] += np.exp(log_joint)
    return {state: weight / posterior.total() for state, weight in posterior.items()}


def label_free(topics, features):
    return tuple(sorted(map(tuple, topics.T))), tuple(sorted(map(tuple, features)))


@pytest.mark.parametrize(
    ("n_threads", "n_sweeps", "tolerance"), [(1, 15_000, 0.012), (2, 3000, 0.025)]
)
def test_the_chain_matches_the_enumerated_posterior(n_threads, n_sweeps, tolerance, monkeypatch):
    monkeypatch.setattr(sweeps, "_BLOCK_ENTRIES", 1)
    monkeypatch.setattr(sweeps, "_TOKENS_TO_RELAX", 0)
    model, _, batch = GibbsMMLDA(TINY_CONCEPTS, 2, priors=PRIORS, random_state=0).build(TINY)
    sampler = sweeps.Sampler(model, batch, rng := np.random.default_rng(0), n_threads)
    assert sampler.n_threads == n_threads
    visits, state = Counter(), sampler.settled(model.estimates.as_dict(), rng)
    for _ in range(n_sweeps):
        state, counts = sampler.step(state, rng)
        visits[label_free(counts.nodes[model.structure.top], counts.columns["phi_a"].T)] += 1
    for state, probability in exact_posterior().items():
        assert visits[state] / n_sweeps == pytest.approx(probability, abs=tolerance)


@pytest.mark.parametrize("count", [1, 33, 70, 45_000])
@pytest.mark.parametrize("odds", [[0.02, 0.5, 0.0, 0.3, 0.18], [0.01, 0.01, 0.0, 0.08, 0.9]])
def test_a_count_is_dealt_out_multinomially(count, odds):
    n_rows, odds = 20_000, np.array(odds)
    layout = np.arange(n_rows + 1), np.zeros(n_rows, np.int32), np.full(n_rows, count)
    totals = np.zeros((1, 5), np.int64)
    drawn = assign(*layout, np.ones((n_rows, 5)), odds[None], totals, np.random.default_rng(0))
    assert (drawn.sum(1) == count).all()
    assert (drawn.sum(0) == totals[0]).all()
    assert stats.chisquare(totals[0, odds > 0], n_rows * count * odds[odds > 0]).pvalue > 1e-3
    np.testing.assert_allclose(drawn.var(0), count * odds * (1 - odds), rtol=0.2)


@pytest.mark.parametrize("shape", [0.02, 0.1, 0.9, 2.5])
def test_gammas_have_their_distribution(shape):
    shapes = np.tile([shape, shape + 1], (100_000, 1))
    for column, each in zip(
        draw_gammas(shapes, np.random.default_rng(0)).T, shapes[0], strict=True
    ):
        assert stats.kstest(column, stats.gamma(each).cdf).pvalue > 1e-3
        assert (column > 1).mean() == pytest.approx(stats.gamma(each).sf(1), rel=0.12)


def test_many_categories_are_matched_through_noise():
    rng = np.random.default_rng(0)
    topics, order = rng.dirichlet([0.1] * 300, 600), rng.permutation(600)
    noisy = np.array([rng.dirichlet(100 * topic + 0.01) for topic in topics])[order]
    noisy[:300] = rng.dirichlet([1] * 300, 300)  # Half of them are unused.
    found = matching._best_order([(torch.from_numpy(topics), torch.from_numpy(noisy))]).numpy()
    assert sorted(found) == list(range(600))
    assert (found[order[300:]] == np.arange(300, 600)).all()


def test_the_number_of_threads_does_not_change_the_chain(planted, monkeypatch):
    monkeypatch.setattr(sweeps, "_BLOCK_ENTRIES", 300)
    monkeypatch.setattr(sweeps, "_BLOCK_GAMMAS", 10)
    one, two = (
        GibbsMMLDA(planted.concepts, sampling=Sampling(1, 5, 5, threads=n), random_state=0).fit(
            planted.X
        )
        for n in (1, 2)
    )
    np.testing.assert_array_equal(one.components_["m0"], two.components_["m0"])


def test_pyro_runs_the_kernel(planted):
    model, _, batch = GibbsMMLDA(planted.concepts, 3, random_state=0).build(planted.X)
    mcmc = MCMC(GibbsKernel(model, thinning=2), 10, 10, transforms={}, disable_progbar=True)
    mcmc.run(batch)
    samples = mcmc.get_samples()
    assert samples["phi_m0"].shape == (10, 3, 12)
    assert (samples["phi_m0"].diff(dim=0).abs().amax((1, 2)) > 1e-3).all()
    assert matched_accuracy(planted.labels["topic"], samples["theta"].mean(0).argmax(1)) > 0.9


def test_renumbering_undoes_a_permutation(planted):
    fit = GibbsMMLDA(planted.concepts, 3, sampling=BRIEF, random_state=0).fit(planted.X)
    draws = fit.draws_
    original = {name: values.clone() for name, values in draws.latents.items()}
    second = {name: values[1] for name, values in draws.latents.items()}
    second["phi_m1"][:], second["psi_c1"][:] = (
        second["phi_m1"].roll(1, 1),
        second["psi_c1"].roll(1, 2),
    )
    for concept in planted.concepts:
        second[f"psi_{concept}"][:] = second[f"psi_{concept}"].flip(1)
    renumber(draws, fit.model_, fit.model_.estimates.as_dict())
    torch.testing.assert_close(draws.latents, original)


@pytest.mark.parametrize(("at_sweep", "shape"), [(3, (1, 1)), (15, (1, 4)), (35, (1, 10))])
def test_ctrl_c_leaves_a_usable_model(at_sweep, shape, planted, monkeypatch):
    calls, sweep = itertools.count(1), sweeps.Sampler.step

    def interrupted(*arguments):
        if next(calls) == at_sweep:
            raise KeyboardInterrupt
        return sweep(*arguments)

    monkeypatch.setattr(sweeps.Sampler, "step", interrupted)
    with pytest.warns(ConvergenceWarning, match="Interrupted"):
        fit = GibbsMMLDA(planted.concepts, 3, sampling=BRIEF, random_state=0).fit(planted.X)
    assert fit.draws_.shape == shape
    assert matched_accuracy(planted.labels["c0"], fit.predict(planted.X, "c0")) > 0.9


def test_unidentified_categories_keep_to_the_start_and_give_the_chains_product():
    planted = make_planted(120, 6, 6, 2, n_tokens=20, n_features=30)
    fit = GibbsMMLDA(planted.concepts, 3, sampling=Sampling(1, 400, 50), random_state=0)
    draws = fit.fit(planted.X).draws_.latents
    assert matched_accuracy(planted.labels["c0"], fit.predict(planted.X, "c0")) > 0.9
    product = (draws["psi_c0"] @ draws["phi_m0"]).mean((0, 1))
    np.testing.assert_allclose(fit.links_["c0"] @ fit.components_["m0"], product, atol=1e-3)
    # The draws themselves have wandered off.
    assert abs(draws["phi_m0"].mean((0, 1)).numpy() - fit.components_["m0"]).sum(1).mean() > 0.4


def test_a_rows_categories_follow_its_own_tokens_where_topics_cannot():
    planted = make_planted(300, 4, 4, 2, noise=1.0, n_tokens=60)
    fit = GibbsMMLDA(planted.concepts, 8, sampling=BRIEF, random_state=0).fit(planted.X)
    assert (
        min(matched_accuracy(planted.labels[c], fit.predict(planted.X, c)) for c in ("c0", "c1"))
        > 0.95
    )
