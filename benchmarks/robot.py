"""Noticing what is new, and choosing a sense."""

import warnings

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

from benchmarks.common import folder, panel_problems, read, run
from pyro_mmlda import Concept, DeepMMLDA, MultimodalData

MOST_ROWS = 4000


def novelty(options):
    """one class is left out of the fit, and a quarter of the other rows"""
    rows = []
    for name, concept, data in panel_problems(options):
        classes, X = pd.factorize(data.labels[concept])[0], MultimodalData(data.X)
        for seed in range(min(options.seeds, n_classes := classes.max() + 1)):
            rng = np.random.default_rng(seed)
            order = rng.permutation(len(X))[:MOST_ROWS]
            is_new = classes[order] == np.random.default_rng(0).permutation(n_classes)[seed]
            known, train = np.split(order[~is_new], [(~is_new).sum() // 4])
            test = np.concatenate([known, order[is_new]])
            fit = DeepMMLDA(int(n_classes - 1), likelihoods=data.likelihoods(), random_state=seed)
            found = fit.fit(X[train]).novelty(X[test])
            peer = _to_nearest_centre(data.X, train, test, n_classes - 1, seed)
            truth, first = np.arange(len(test)) >= len(known), next(iter(data.X))
            short = {m: _shortened(x[known], rng) for m, x in data.X.items()}
            rows.append(
                {"set": name, "AUC": roc_auc_score(truth, found)}
                | {"k-means": roc_auc_score(truth, peer), "known": np.mean(found[~truth] > 0.95)}
                | {"one modality": np.mean(fit.novelty(X[known].select([first])) > 0.95)}
                | {"a fifth as long": np.mean(fit.novelty(short) > 0.95)}
            )
    table = pd.DataFrame(rows).groupby("set", sort=False).mean()
    return pd.concat([table, table.mean().to_frame("mean").T])


def _shortened(x, rng):
    if not sparse.issparse(x) or (x.data % 1).any():
        return x
    return sparse.csr_array((rng.binomial(x.data.astype(int), 0.2), x.indices, x.indptr), x.shape)


def _to_nearest_centre(X, train, test, n_clusters, seed):
    """With the views prepared as for the clustering peers, from the training rows alone."""
    views = []
    for x in X.values():
        if sparse.issparse(x):
            is_sparse = x.nnz < 0.1 * np.prod(x.shape)
            x = TfidfTransformer(use_idf=is_sparse).fit(x[train].sqrt()).transform(x.sqrt())
        else:
            x = StandardScaler().fit(x[train]).transform(x)
        own = (x := sparse.csr_array(x))[train]
        views.append(x / np.sqrt((own * own).sum() / len(train) - np.square(own.mean(0)).sum()))
    joint = sparse.hstack(views, "csr")
    return (
        KMeans(n_clusters, n_init=3, random_state=seed)
        .fit(joint[train])
        .transform(joint[test])
        .min(1)
    )


def senses(options):
    """ur5_containers with labels: accuracy on a third of the rows, after two senses"""
    place, rows = folder("ur5_containers", options), []
    labels = pd.read_csv(place / "labels.csv")
    X = {path.stem: read(path) for path in sorted(place.glob("*.np[yz]"))}
    likelihoods = {name: "gaussian" for name, x in X.items() if not sparse.issparse(x)}
    for concept in "color", "content", "weight":
        for seed in range(options.seeds):
            rng, truth = np.random.default_rng(seed), labels[concept].to_numpy()
            test, train = np.split(rng.permutation(len(labels)), [len(labels) // 3])
            concepts = {concept: Concept(len(set(truth)), list(X))}
            fit = DeepMMLDA(concepts, likelihoods=likelihoods, random_state=seed)
            fit.fit(MultimodalData(X)[train], labels={concept: truth[train]})
            row, tested = {"concept": concept}, {name: x[test] for name, x in X.items()}
            for way in "by gain", "at random":
                used = pd.DataFrame(False, range(len(test)), list(X))
                for _ in range(2):
                    seen = MultimodalData(tested, {name: used[name].to_numpy() for name in X})
                    merits = rng.random(used.shape)
                    if way == "by gain":
                        merits = fit.information_gain(seen)[list(X)].to_numpy()
                    used |= np.eye(len(X), dtype=bool)[np.where(used, -1, merits).argmax(1)]
                seen = MultimodalData(tested, {name: used[name].to_numpy() for name in X})
                row[way] = np.mean(fit.predict_label(seen) == truth[test])
            rows.append(row)
    return pd.DataFrame(rows).groupby("concept").mean()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(novelty, senses)
