"""Deep graphs, covariates, and the part that RSB-mMLDA's recurrent networks play."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax
from sklearn.metrics import normalized_mutual_info_score

from benchmarks.common import folder, load, read, run
from pyro_mmlda import RSBMMLDA, Covariates, DeepMMLDA, GibbsMMLDA, matched_accuracy
from pyro_mmlda.datasets import make_tree
from pyro_mmlda.models.sticks import Unrolled


def depth(options):
    """the worst accuracy of any upper concept, given only the lowest concepts' modalities"""
    rows = []
    for sizes, n_children in ([4, 6, 8], 3), ([6, 6, 6], 3), ([4, 4, 4, 4, 4], 2):
        for seed in range(min(3, options.seeds)):
            tree = make_tree(600, sizes, n_children, noise=0.02, random_state=seed)
            lowest = [c.modalities[0] for c in tree.concepts.values() if not c.children]
            given, row = {name: tree.X[name] for name in lowest}, {"levels": str(sizes)}
            for estimator in DeepMMLDA, RSBMMLDA, GibbsMMLDA:
                fit = estimator(tree.concepts, random_state=seed).fit(tree.X)
                row[estimator.__name__] = min(
                    matched_accuracy(tree.labels[name], fit.predict(given, name))
                    for name, concept in tree.concepts.items()
                    if concept.children
                )
            rows.append(row)
    return pd.DataFrame(rows).groupby("levels", sort=False).mean()


def prevalence(options):
    """the largest error in planted effects of 1, -1 and 0 on the logits; 2,000 rows of 60 tokens"""
    rows = []
    for n_topics in 4, 8:
        for spread in 0.5, 1.0, 2.0:
            for seed in range(options.seeds):
                rng = np.random.default_rng(seed)
                topics, dose = rng.dirichlet(np.full(200, 0.1), n_topics), rng.normal(size=2000)
                effect = np.pad([1.0, -1.0], (0, n_topics - 2))
                theta = softmax(rng.normal(dose[:, None] * effect, spread), 1)
                fit = DeepMMLDA(n_topics, covariates=Covariates(["dose"]), random_state=seed)
                fit.fit({"x": rng.multinomial(60, theta @ topics), "dose": dose})
                _, order = linear_sum_assignment(-topics @ fit.components_["x"].T)
                rows.append((n_topics, spread, abs(fit.effects_["dose"][0, order] - effect).max()))
    table = pd.DataFrame(rows, columns=["topics", "spread of the logits", "error"])
    return table.groupby(["topics", "spread of the logits"])["error"].agg(["mean", "max"])


def batches(options):
    """accuracy on 5 classes under an effect of 4 batches that is twice as large as their own"""
    rows = []
    for likelihood in "mixture", "gaussian":
        for seed in range(options.seeds):
            rng = np.random.default_rng(seed)
            classes, batch = rng.integers(5, size=1000), rng.integers(4, size=1000)
            logits = rng.normal(0, 0.7, (5, 150))[classes] + rng.normal(0, 1.4, (4, 150))[batch]
            is_real = likelihood == "gaussian"
            x = rng.normal(logits) if is_real else rng.multinomial(150, softmax(logits, 1))
            found = _with_and_without({"x": x}, batch, 5, likelihood, seed)
            rows.append({"data": likelihood} | {k: matched_accuracy(classes, f) for k, f in found})
    return pd.DataFrame(rows).groupby("data", sort=False).mean()


def behaviours(options):
    """NMI of sinapov100's object categories, with the robot's behaviour as the batch"""
    data, rows = load("sinapov100", options).alone("category"), []
    for seed in range(options.seeds):
        for name, found in _with_and_without(
            data.X, data.labels["behaviour"], 20, "gaussian", seed
        ):
            scores = {
                label: normalized_mutual_info_score(data.labels[label], found)
                for label in ("category", "behaviour")
            }
            rows.append({"covariate": name} | scores)
    return pd.DataFrame(rows).groupby("covariate", sort=False).mean()


def blogs(options):
    """poliblog5k, 20 topics: those that lean furthest by a blog's rating and by the day"""
    source = folder("poliblog5k", options)
    about, words = (
        pd.read_csv(source / "labels.csv"),
        (source / "vocabulary.txt").read_text().split(),
    )
    X = {"words": read(source / "words"), "rating": about["rating"], "day": about["day"]}
    fit = DeepMMLDA(20, covariates=Covariates(["rating", "day"]), random_state=0).fit(X)
    topics, (conservative, liberal) = fit.components_["words"], fit.effects_["rating"]
    telling = (topics * np.log(topics / topics.mean(0))).argsort(1)[:, :-6:-1]
    table = pd.DataFrame(
        {"liberal": liberal - conservative, "100 days": 100 * fit.effects_["day"][0]},
        index=[" ".join(words[n] for n in top) for top in telling],
    )
    return pd.concat([table.sort_values(by).iloc[[0, 1, -2, -1]] for by in table])


def recurrence(options):
    """RSB-mMLDA on the smart house, as it is and with its networks' outputs held at 0"""

    def offsets_alone(self, slots):
        return torch.stack([self.offsets[slot] for slot in slots])

    rows = []
    for seed in range(options.seeds):
        data = load("house9", options, seed)
        for name, forward in ("with", Unrolled.forward), ("without", offsets_alone):
            with patch.object(Unrolled, "forward", forward):
                fit = RSBMMLDA(data.concepts, random_state=seed).fit(data.X)
                accuracy = np.mean(list(data.accuracies(fit).values()))
                rows.append((name, accuracy, fit.n_topics_, fit.history_["loss"].dropna().iloc[-1]))
    table = pd.DataFrame(rows, columns=["networks", "accuracy", "topics", "loss"])
    return table.groupby("networks").mean()


def _with_and_without(X, batch, n_categories, likelihood, seed):
    """Each row's category, from fits that do not know its batch and that do."""
    options = {"likelihoods": likelihood, "random_state": seed}
    yield "without", DeepMMLDA(n_categories, **options).fit_predict(X)
    fit = DeepMMLDA(
        n_categories, covariates=Covariates(content={m: ["batch"] for m in X}), **options
    )
    yield "with", fit.fit_predict(X | {"batch": pd.Categorical(batch)})


if __name__ == "__main__":
    run(depth, prevalence, batches, behaviours, blogs, recurrence)
