"""Deep-mMLDA's accuracy with default settings, as means over seeds."""

from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import normalized_mutual_info_score
from sklearn.mixture import GaussianMixture

from benchmarks import peers
from benchmarks.common import SEVERAL_CONCEPTS, load, panel_problems, run
from pyro_mmlda import DeepMMLDA, MultimodalData, Training, matched_accuracy
from pyro_mmlda.datasets import make_places, make_smart_house, smart_house
from pyro_mmlda.start.memberships import Start


def fit_with_start(data, seed):
    """A default fit, and the clusters at which it began."""
    starts, find = [], Start.find

    def noting(*arguments):
        starts.append(find(*arguments))
        return starts[-1]

    with patch.object(Start, "find", noting):
        return data.fit(seed), starts[0].members


def panel(options):
    """matched accuracy of the start, of the fit, and of the peers (3 seeds at most)"""
    rows = []
    for name, concept, data in panel_problems(options):
        truth, size = data.labels[concept], data.concepts[concept].n_categories
        for seed in range(options.seeds):
            fit, start = fit_with_start(data, seed)
            found = {"start": start[concept].argmax(1), "fit": fit.predict(data.X)}
            found |= peers.clusterings(data.X, size, seed) if seed < 3 else {}
            rows.append({"set": name} | {k: matched_accuracy(truth, x) for k, x in found.items()})
    table = pd.DataFrame(rows).groupby("set", sort=False).mean()
    return pd.concat([table, table.mean(skipna=False).to_frame("mean").T])


def places(options):
    """matched accuracy on points of a plane, beside scikit-learn's GaussianMixture"""
    rows = []
    for layout in "grid", "ring", "corridor":
        for seed in range(options.seeds):
            made = make_places(layout, random_state=seed)
            truth, size = made.labels["place"], made.labels["place"].nunique()
            ours = DeepMMLDA(size, likelihoods="gaussian", random_state=seed).fit_predict(made.X)
            theirs = GaussianMixture(size, n_init=5, random_state=seed).fit_predict(
                made.X["position"]
            )
            rows.append((layout, matched_accuracy(truth, ours), matched_accuracy(truth, theirs)))
    return pd.DataFrame(rows, columns=["layout", "fit", "peer"]).groupby("layout").mean()


def admixtures(options):
    """the topics' total variation from the truth; 2,000 rows, 5 topics, 200 features"""
    rows = []
    for alpha in 0.1, 0.5:
        for n_tokens in 15, 100, 3000:
            for seed in range(min(3, options.seeds)):
                rng = np.random.default_rng(seed)
                topics = rng.dirichlet(np.full(200, 0.1), 5)
                X = {
                    "x": rng.multinomial(n_tokens, rng.dirichlet(np.full(5, alpha), 2000) @ topics)
                }
                row = {"alpha": alpha, "tokens": n_tokens}
                for column, extra in (
                    ("alone", {}),
                    ("beside noise", {"z": rng.normal(size=(2000, 1))}),
                ):
                    fit = DeepMMLDA(
                        5, likelihoods=dict.fromkeys(extra, "gaussian"), random_state=seed
                    )
                    gaps = (
                        abs(topics[:, None] - np.asarray(fit.fit(X | extra).components_["x"])).sum(
                            2
                        )
                        / 2
                    )
                    row[column] = gaps[linear_sum_assignment(gaps)].mean()
                rows.append(row)
    return pd.DataFrame(rows).groupby(["alpha", "tokens"]).mean()


def hierarchy(options):
    """share of wrong categories on the smart house, by the share of scenes that break a habit"""
    rows = []
    for name, unusual in ("house4", 0.05), ("house9", 0.05), ("house9", 0.25), ("house9", 0.5):
        for seed in range(options.seeds):
            with patch.object(smart_house, "UNUSUAL_SHARE", unusual):
                data = load(name, options, seed)
            errors = 1 - _alone_and_joint(data, seed, matched_accuracy).mean()
            rows.append({"set": name, "unusual": unusual, **errors})
    table = pd.DataFrame(rows).groupby(["set", "unusual"]).mean()
    return table.assign(fewer=1 - table["joint"] / table["alone"])


def real_hierarchies(options):
    """NMI of each concept of the real sets that have several"""
    tables = {
        (name, seed): _alone_and_joint(load(name, options), seed, normalized_mutual_info_score)
        for name in SEVERAL_CONCEPTS
        for seed in range(options.seeds)
    }
    return pd.concat(tables).groupby(level=[0, 2], sort=False).mean()


def _alone_and_joint(data, seed, measure):
    joint, scores = data.fit(seed), {}
    for concept in data.concepts:
        own, truth = data.alone(concept), data.labels[concept]
        scores[concept] = {
            "alone": measure(truth, own.fit(seed).predict(own.X)),
            "joint": measure(truth, joint.predict(data.X, concept)),
        }
    return pd.DataFrame(scores).T


def cross_modal(options):
    """nats a token gained on held-out rows over the modality's overall frequencies"""
    house = make_smart_house(595)
    sensors = [name for name in house.X if not name.endswith("word")]
    others = [name for name in house.X if name not in house.concepts["object"].modalities]
    tasks = [
        ("object words from sensors", house, sensors, "object_word"),
        ("image from the other concepts", house, others, "image"),
    ]
    if options.data:
        tasks += [
            ("protein from rna", load("citeseq_pbmc", options), ["rna"], "protein"),
            ("reuters from bbc", load("three_sources", options), ["bbc"], "reuters"),
        ]
    rows = []
    for task, source, given, target in tasks:
        data = MultimodalData(source.X)
        for seed in range(options.seeds):
            test = np.random.default_rng(seed).permutation(len(data)) < len(data) // 4
            counts = data[test].matrices[target]
            overall = data[~test].matrices[target].sum(0) + 0.5
            row = {"task": task}
            for column, training in ("default", Training()), ("no hiding", Training(hiding=0)):
                fit = DeepMMLDA(
                    source.concepts, source.n_topics, training=training, random_state=seed
                )
                predicted = fit.fit(data[~test]).predict_modality(data[test].select(given), target)
                row[column] = (
                    counts * np.log(predicted * overall.sum() / overall)
                ).sum() / counts.sum()
            rows.append(row)
    return pd.DataFrame(rows).groupby("task", sort=False).mean()


if __name__ == "__main__":
    run(panel, places, admixtures, hierarchy, real_hierarchies, cross_modal)
