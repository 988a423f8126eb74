"""Whether posteriors and scores are right, on data that is drawn from the model itself."""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import gammaln, logsumexp, softmax
from scipy.stats import binom, multivariate_t, norm

from benchmarks.common import run
from benchmarks.gibbs import in_version, versions
from benchmarks.simulated import from_deep, from_dirichlet
from pyro_mmlda import (
    Covariates,
    DeepMMLDA,
    GibbsMMLDA,
    MultimodalData,
    Priors,
    Sampling,
    draw_from_guide,
    to_arviz,
)

N_EXPORTED = 200
LENGTHS = 15, 100, 3000


def _posterior(fit, made):
    return fit.to_arviz(made.X, rows=slice(N_EXPORTED), groups="posterior").posterior


def _bare_guide(fit, made):
    model, guide, batch = fit.build(MultimodalData(made.X)[:N_EXPORTED])
    return to_arviz(model, batch, draw_from_guide(model, guide, batch), "posterior").posterior


def _covered(made, posterior):
    """The share of true values inside the central 90% interval, by the kind of site."""
    ranks = made.ranks(posterior)
    kinds = {"topics": "theta", "categories": "theta_", "phi": "phi_", "effects": "effect_"}
    groups = {
        kind: [x for name, x in ranks.items() if name in (site, site + name[-1])]
        for kind, site in kinds.items()
    }
    return {kind: np.mean(abs(np.concatenate(x) - 0.5) < 0.45) for kind, x in groups.items() if x}


def _coverage(estimator, simulate, shapes, options):
    rows = []
    for links, size in shapes:
        for n_tokens in LENGTHS:
            # Automatic weights temper long rows only where there are several modalities.
            for weights in ["auto", None] if links and n_tokens > 200 else ["auto"]:
                for seed in range(options.seeds):
                    made = simulate(n_tokens, links, size, seed=seed)
                    fit = estimator(made.concepts, weights=weights, random_state=seed).fit(made.X)
                    row = {"links": links or "flat", "size": size, "tokens": n_tokens}
                    row |= {"weights": str(weights)} | _covered(made, _posterior(fit, made))
                    if estimator is DeepMMLDA:
                        row["bare guide"] = _covered(made, _bare_guide(fit, made))["categories"]
                    rows.append(row)
    return pd.DataFrame(rows).groupby(["links", "size", "tokens", "weights"], sort=False).mean()


def svi(options):
    """coverage of DeepMMLDA's 90% intervals; 1,500 rows of 200 features"""
    shapes = (None, 5), (None, 20), ("distinct", 5), ("random", 5)
    return _coverage(DeepMMLDA, from_deep, shapes, options)


def gibbs(options):
    """coverage of GibbsMMLDA's 90% intervals; 1,500 rows of 200 features"""
    return _coverage(GibbsMMLDA, from_dirichlet, [(None, 5), ("distinct", 5)], options)


def effects(options):
    """coverage of the 90% intervals of two covariates' effects on five topics"""
    rows = []
    for n_tokens in LENGTHS:
        for seed in range(options.seeds):
            made = from_deep(n_tokens, effect=0.5, seed=seed)
            fit = DeepMMLDA(made.concepts, covariates=Covariates(["u"]), random_state=seed)
            rows.append({"tokens": n_tokens} | _covered(made, _posterior(fit.fit(made.X), made)))
    return pd.DataFrame(rows).groupby("tokens").mean()


def ranks(options):
    """simulation-based calibration of a row's proportions, drawn in calibration.png"""
    found = {"The bare guide": [], "SVI: to_arviz": [], "Gibbs: to_arviz": [], "NUTS, shared": []}
    for seed in range(options.seeds):
        made = from_deep(100, seed=seed)
        fit = DeepMMLDA(made.concepts, random_state=seed).fit(made.X)
        results = [(made, _bare_guide(fit, made)), (made, _posterior(fit, made))]
        made = from_dirichlet(100, seed=seed)
        fit = GibbsMMLDA(made.concepts, random_state=seed).fit(made.X)
        results.append((made, _posterior(fit, made)))
        made = from_deep(100, size=3, n_rows=60, n_features=20, seed=seed)
        fit = DeepMMLDA(made.concepts, priors=Priors(0.5), random_state=seed).fit(made.X)
        sampled = fit.nuts(made.X, Sampling(1, 100, 100), shared=True, groups="posterior")
        results.append((made, sampled.posterior))
        for each, (made, posterior) in zip(found.values(), results, strict=True):
            each.append(made.ranks(posterior)["theta_a"])
    found = {name: np.concatenate(each) for name, each in found.items()}
    _plot(found)
    return pd.Series({name: np.mean(abs(x - 0.5) < 0.45) for name, x in found.items()})


def _plot(found, n_bins=20):
    figure, panels = plt.subplots(
        1, len(found), figsize=(11, 2.8), sharey=True, layout="constrained"
    )
    for panel, (name, values) in zip(panels, found.items(), strict=True):
        band = np.array(binom.interval(0.99, len(values), 1 / n_bins)) * n_bins / len(values)
        panel.hist(values, n_bins, (0, 1), density=True)
        panel.axhspan(*band, color="black", alpha=0.15, linewidth=0)
        panel.set(title=name, xlabel="rank of the true proportion", xlim=(0, 1))
    panels[0].set_ylabel("density")
    figure.savefig("calibration.png", dpi=80)


def scores(options):
    """a row's score against brute force, and against its copy at another place, in nats"""
    rows = []
    for size in 5, 20:
        for n_tokens in LENGTHS:
            made = from_deep(n_tokens, size=size)
            fit, X = DeepMMLDA(made.concepts, random_state=0).fit(made.X), made.X["a"]
            found = fit.score_samples({"a": X[:30]})
            copies = fit.score_samples({"a": X[::-1]})[::-1][:30]
            prior = fit.model_.topic_prior()
            normal = norm(prior.mean.numpy(), prior.stddev.numpy())
            errors = found - [_brute_force(x, fit.components_["a"], normal) for x in X[:30]]
            rows.append(
                {"size": size, "tokens": n_tokens, "mean error": errors.mean()}
                | {"mean size": abs(errors).mean(), "largest": abs(errors).max()}
                | {"copies": abs(found - copies).max()}
            )
    return pd.DataFrame(rows).set_index(["size", "tokens"])


def speed(options):
    """seconds of DeepMMLDA.score on 20,000 rows of 100 tokens, against --release"""
    rows = {}
    for links, size, width in (
        (None, 5, 200),
        (None, 20, 2000),
        ("distinct", 8, 20),
        (None, 100, 2000),
    ):
        X = from_deep(100, links, size, 20_000, width).X
        job = {"X": {name: x[:1500] for name, x in X.items()}, "size": size, "scored": X}
        rows[links or "flat", size, width] = {
            name: in_version(folder, task="score_by_svi", **job)
            for name, folder in versions(options).items()
        }
    return pd.DataFrame(rows).T


def _brute_force(x, phi, prior):
    """Importance sampling from a Student's t, which rounds of rising weight on the data adapt."""
    rng, seen = np.random.default_rng(0), x > 0
    mean, covariance = prior.mean(), np.diag(prior.var())
    for power in [*np.geomspace(1 / x.sum(), 1, 16), 1, 1, None]:
        proposal = multivariate_t(mean, covariance, df=20, seed=rng)
        z = proposal.rvs(4000 if power else 60_000)
        fits = np.log(softmax(z, 1) @ phi[:, seen]) @ x[seen]
        log_weights = (power or 1) * fits + prior.logpdf(z).sum(1) - proposal.logpdf(z)
        weights = softmax(log_weights)
        mean, covariance = weights @ z, 0.7 * np.cov(z.T, aweights=weights) + 0.3 * covariance
    return logsumexp(log_weights) - np.log(len(z)) + gammaln(x.sum() + 1) - gammaln(x + 1).sum()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(svi, gibbs, effects, ranks, scores, speed)
