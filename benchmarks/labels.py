"""The accuracy of `predict_label` with default settings, beside logistic regression."""

from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from benchmarks import peers
from benchmarks.common import SEVERAL_CONCEPTS, load, panel_problems, run
from pyro_mmlda import DeepMMLDA, GibbsMMLDA, Sampling

PER_CLASS = 5


def labels(options):
    """accuracy on the other rows, from five labelled rows a class; "joint" fits a whole set"""
    return _few_labels(options, DeepMMLDA)


def gibbs(options):
    """the same for GibbsMMLDA, with short chains"""
    return _few_labels(options, GibbsMMLDA, sampling=Sampling(1, 20, 20))


def all_labels(options):
    """accuracy on a quarter of the rows, which are new, when all the others are labelled"""
    rows = []
    for name, concept, data in _problems(options):
        truth, features = data.labels[concept].to_numpy(), peers.prepared(data.X)
        for seed in range(options.seeds):
            old = np.random.default_rng(seed).permutation(len(truth)) >= len(truth) // 4
            known = replace(data, X={m: x[old] for m, x in data.X.items()})
            found = known.fit(seed, labels=truth[old]).predict_label(data.X)
            scores = {"peer": _peer(features, truth, old), "fit": (found == truth)[~old].mean()}
            rows.append({"set": name, "concept": concept} | scores)
    return _means(rows)


def _few_labels(options, estimator, **settings):
    rows = []
    for name, concept, data in _problems(options):
        truth, features = data.labels[concept], peers.prepared(data.X)
        for seed in range(options.seeds):
            given = _few(truth, seed)
            fit = data.fit(seed, estimator, given, **settings)
            peer = _peer(features, truth.to_numpy(), given.notna().to_numpy())
            scores = {"peer": peer, "fit": _accuracy(fit, data, given)}
            rows.append({"set": name, "concept": concept} | scores)
    for name in SEVERAL_CONCEPTS if options.data else ():
        data = load(name, options)
        for seed in range(options.seeds):
            given = {concept: _few(data.labels[concept], seed) for concept in data.concepts}
            fit = data.fit(seed, estimator, given, **settings)
            rows += [
                {"set": name, "concept": concept, "joint": _accuracy(fit, data, given[concept])}
                for concept in given
            ]
    return _means(rows)


def _problems(options):
    yield from panel_problems(options)
    for name in SEVERAL_CONCEPTS if options.data else ():
        data = load(name, options)
        yield from ((name, concept, data.alone(concept)) for concept in data.concepts)


def _few(truth, seed):
    """The labels of some random rows of each class, and NaN for the others."""
    shuffled = truth.sample(frac=1, random_state=seed)
    return shuffled.groupby(shuffled).head(PER_CLASS).reindex(truth.index)


def _accuracy(fit, data, given):
    is_right = fit.predict_label(data.X, given.name) == data.labels[given.name]
    return is_right[given.isna()].mean()


def _peer(features, truth, known):
    regression = LogisticRegression(C=30, max_iter=1000).fit(features[known], truth[known])
    return regression.score(features[~known], truth[~known])


def _means(rows):
    table = pd.DataFrame(rows).groupby(["set", "concept"], sort=False).mean()
    table.loc[("mean", ""), :] = table.mean(skipna=False)
    return table.assign(gain=table["fit"] - table["peer"])


if __name__ == "__main__":
    run(labels, gibbs, all_labels)
