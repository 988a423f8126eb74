"""Each move by itself must leave the posterior as it is."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from pyro import poutine
from scipy import stats

from pyro_mmlda import Concept, GibbsMMLDA, Priors
from pyro_mmlda.mcmc import marginal, transfers
from pyro_mmlda.mcmc.hamiltonian import Hamiltonian, Tuning
from pyro_mmlda.mcmc.monitor import Monitor
from pyro_mmlda.mcmc.moves import Moves, Position
from pyro_mmlda.mcmc.sweeps import Sampler, State, draw_dirichlet

CONCEPTS = {"p": Concept(2, ["a", "w"]), "q": Concept(2, ["w"])}
X = {"a": np.array([[3, 0, 1], [0, 2, 0]]), "w": np.array([[2, 0], [1, 1]])}


def sampler_of(estimator, data):
    model, _, batch = estimator.set_params(random_state=0).build(data)
    return Sampler(model, batch, np.random.default_rng(0)), batch


@pytest.fixture(scope="module")
def posterior():
    """A sampler, and independent draws of its posterior, by rejection from the prior."""
    sampler, _ = sampler_of(GibbsMMLDA(CONCEPTS, 2, priors=Priors(0.6, 0.3, 0.4)), X)
    rng, n = np.random.default_rng(1), 300_000
    theta = rng.dirichlet([0.6] * 2, (n, 2))
    shared = {f"psi_{c}": rng.dirichlet([0.3] * 2, (n, 2)) for c in "pq"}
    shared["phi_a"], shared["phi_w"] = (
        rng.dirichlet([0.4] * 3, (n, 2)),
        rng.dirichlet([0.4] * 2, (n, 4)),
    )
    p, q = (theta @ shared[f"psi_{c}"] for c in "pq")
    odds = {"a": p @ shared["phi_a"], "w": np.concatenate([p, q], 2) @ shared["phi_w"]}
    likelihood = np.prod([(odds[m] ** X[m]).prod((1, 2)) for m in X], 0)
    kept = np.flatnonzero(rng.random(n) * likelihood.max() < likelihood)[:600]
    assert len(kept) == 600
    return sampler, [
        State(theta[i], {m: x[i].T.copy() for m, x in shared.items()}, {}) for i in kept
    ]


def assert_invariant(sampler, states, move, moving, repeats):
    """Moved posterior draws must have the statistics that they had."""
    changes, rng, likelihood = (
        defaultdict(list),
        np.random.default_rng(2),
        marginal.Marginal(sampler),
    )
    for before in states:
        after = before
        for _ in range(repeats):
            after = move(after, rng)
        for sign, state in (-1, before), (1, after):
            changes["fit", "all"].append(sign * likelihood.log_likelihood(*state[:2]).sum())
            for name, x in (state.columns | {"theta": state.theta}).items():
                changes[name, "all"].append(sign * np.log(x).sum())
                changes[name, "first"].append(sign * np.sqrt(x[0]).sum())
    for (name, _), signed in changes.items():
        paired = np.reshape(signed, (-1, 2)).sum(1)
        assert (np.mean(abs(paired) > 1e-6) > 0.3) == (name in {"fit", *moving}), name
        assert abs(paired.mean()) <= 3.3 * stats.sem(paired) + 1e-9, name


@pytest.mark.parametrize("shared", [[], ["psi_p", "psi_q", "phi_a", "phi_w"]])
def test_a_trajectory_keeps_the_posterior(posterior, shared):
    sampler, states = posterior
    scales = {name: np.full(states[0].columns[name].shape[1], 2.0) for name in shared}
    step, tuning = Hamiltonian(sampler).step, Tuning(0.7, 5, scales)
    assert_invariant(
        sampler,
        states,
        lambda x, rng: step(x, tuning, rng)[0],
        ["theta", *shared],
        1 if shared else 3,
    )


def test_transfers_keep_the_posterior(posterior, monkeypatch):
    monkeypatch.setattr(transfers, "_FEWEST_TOKENS", 1)
    sampler, states = posterior
    step = transfers.Transfers(sampler).step
    usage = {name: np.ones(x.shape) for name, x in states[0].columns.items()}
    assert_invariant(sampler, states, lambda x, rng: step(x, usage, rng), ["phi_a", "phi_w"], 6)


def test_an_over_relaxed_draw_keeps_its_dirichlet_and_lies_opposite():
    rng, shapes = np.random.default_rng(0), np.array([0.1, 1.1, 3.1, 200.1, 300.1])
    drawn = first = rng.dirichlet(shapes, 20_000)
    for _ in range(5):
        drawn = draw_dirichlet(np.tile(shapes, (len(first), 1)), 1, rng, drawn)
    for own, shape in zip(drawn.T, shapes, strict=True):
        assert stats.kstest(own, stats.beta(shape, shapes.sum() - shape).cdf).pvalue > 1e-3
    assert np.corrcoef(first[:, 3], drawn[:, 3])[0, 1] < -0.5


@pytest.mark.parametrize("dense_speedup", [1e-9, 1e9], ids=["sparse", "dense"])
def test_the_likelihood_and_its_slopes_are_the_programs(dense_speedup, monkeypatch):
    monkeypatch.setattr(marginal, "_DENSE_SPEEDUP", dense_speedup)
    rng = np.random.default_rng(0)
    data = {"a": rng.poisson(1, (9, 5)), "w": rng.poisson(2, (9, 4)), "r": rng.normal(size=(9, 2))}
    concepts = {"p": Concept(3, ["a", "w"]), "q": Concept(2, ["w", "r"])}
    sampler, batch = sampler_of(GibbsMMLDA(concepts, 2, likelihoods={"r": "gaussian"}), data)
    state, _ = sampler.step(sampler.settled(sampler.model.estimates.as_dict(), rng), rng)
    values = {name: x.requires_grad_() for name, x in sampler.values_of(state).items()}
    trace = poutine.trace(poutine.condition(sampler.model, values)).get_trace(batch)
    trace.compute_log_prob()
    terms = {name: trace.nodes[f"x_{name}"]["log_prob"] for name in data}
    monitored = Monitor(sampler.model, batch, sampler).log_likelihoods(state, values)
    torch.testing.assert_close(monitored, terms, check_dtype=False, atol=1e-3, rtol=0)
    sum(terms.values()).sum().backward()
    likelihood = marginal.Marginal(sampler)
    columns = state.columns | likelihood.densities(state.normals)
    by_row, by_site = likelihood.expected_counts(state.theta, columns)
    for name, found in {"theta": by_row, **{n: by_site[n].T for n in state.columns}}.items():
        np.testing.assert_allclose(found, (values[name] * values[name].grad).detach(), atol=1e-3)


@pytest.mark.parametrize("seed", range(2))
def test_on_long_rows_the_chain_travels_further_than_by_sweeps_alone(seed):
    rng = np.random.default_rng(seed)
    counts = rng.multinomial(30_000, rng.dirichlet([1] * 3, 60) @ rng.dirichlet([2] * 20, 3))
    sampler, _ = sampler_of(GibbsMMLDA(3, priors=Priors(alpha=1, beta=1)), counts)
    moves = Moves(sampler)
    position = Position(sampler.settled(sampler.model.estimates.as_dict(), rng))
    helped, alone = [], []
    for step in range(400):
        position = moves.step(position, rng, is_warming=step < 100)
        helped.append(position.state)
    for _ in range(300):
        alone.append(sampler.step((alone or helped)[-1], rng)[0])
    phis = (np.array([x.columns["phi_x"] for x in states]) for states in (helped[100:], alone))
    jumps = [np.mean((phi[40:] - phi[:-40]) ** 2) for phi in phis]
    assert jumps[0] > 2 * jumps[1]
