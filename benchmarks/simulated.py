"""Rows drawn from the models themselves, by NumPy alone, with the truth behind them."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from pyro_mmlda import Concept


@dataclass
class Simulated:
    X: dict
    concepts: dict
    truth: dict
    """By the name of the site."""

    def matched(self, posterior):
        """For each site of the truth: its (draws, ...) values, numbered as the truth is."""
        draws = {name: np.concatenate(np.asarray(x)) for name, x in posterior.items()}
        found = {}
        for name in (name for name in self.truth if name.startswith("theta") and name in draws):
            ours = draws[name].mean(0)
            theirs, size = self.truth[name][: len(ours)], ours.shape[1]
            likeness = np.corrcoef(theirs.T, ours.T)[:size, size:]
            order = linear_sum_assignment(likeness, maximize=True)[1]
            found[name] = draws[name][..., order]
            if (phi := name.replace("theta", "phi")) in draws:
                found[phi] = draws[phi][:, order]
            if "effect_u" in draws:
                found["effect_u"] = draws["effect_u"][..., order]
        return found

    def ranks(self, posterior):
        """The share of draws below each true value; of phi, only for entries above 0.01."""
        found = {}
        for name, draws in self.matched(posterior).items():
            truth = self.truth[name][: draws.shape[1]]
            is_counted = truth > (0.01 if name.startswith("phi") else -np.inf)
            below = (draws < truth).sum(0) + np.random.default_rng(0).random(truth.shape)
            found[name] = (below / (len(draws) + 1))[is_counted]
        return found


def from_deep(n_tokens, links=None, size=5, n_rows=1500, n_features=200, effect=0.0, seed=0):
    """Deep-mMLDA under its default alpha and beta. Layered rows have two concepts, with sigma 1.

    `links` is None for a flat model. Under "distinct" each topic has a category of its own, with a
    logit of 6, and under "random" the logits are normal with a deviation of 2.
    """
    rng = np.random.default_rng(seed)
    logits, X, truth = rng.normal(0, (2 - 2 / size) ** 0.5, (n_rows, size)), {}, {}
    if effect:
        X["u"], slopes = rng.normal(size=(n_rows, 2)), rng.normal(0, effect, (2, size))
        logits = 0.8 * logits + X["u"] @ slopes
        truth["effect_u"] = slopes - slopes.mean(1, keepdims=True)
    top = softmax(logits, 1)
    thetas = {"a": top}
    if links:
        truth["theta"] = top
        for name in "ab":
            b = 6 * np.eye(size) if links == "distinct" else rng.normal(0, 2, (size, size))
            thetas[name] = softmax(rng.normal(top @ b), 1)
    return _observed(thetas, X, truth, n_tokens, n_features, rng)


def from_dirichlet(n_tokens, links=None, size=5, n_rows=1500, n_features=200, seed=0):
    """mMLDA under its default priors. "distinct" links give a topic 0.8 of its own category."""
    rng = np.random.default_rng(seed)
    top = rng.dirichlet(np.full(size, 0.1), n_rows)
    if not links:
        return _observed({"a": top}, {}, {}, n_tokens, n_features, rng)
    psi = {name: 0.8 * np.eye(size) + 0.2 * rng.dirichlet([0.1] * size, size) for name in "ab"}
    if links == "random":
        psi = {name: rng.dirichlet([0.1] * size, size) for name in "ab"}
    made = _observed({c: top @ x for c, x in psi.items()}, {}, {}, n_tokens, n_features, rng)
    return Simulated(made.X, made.concepts, {"theta": top})


def _observed(thetas, X, truth, n_tokens, n_features, rng):
    for name, theta in thetas.items():
        phi = rng.dirichlet(np.full(n_features, 0.1), theta.shape[1])
        X[name] = rng.multinomial(n_tokens, theta @ phi)
        truth |= {f"theta_{name}": theta, f"phi_{name}": phi}
    concepts = {name: Concept(theta.shape[1], [name]) for name, theta in thetas.items()}
    return Simulated(X, concepts, truth)
