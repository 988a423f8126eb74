"""Deep-mMLDA's accuracy with default settings, as means over seeds."""

import numpy as np
import pandas as pd

from benchmarks import peers
from benchmarks.common import REAL_SETS, load, run
from pyro_mmlda import DeepMMLDA, MultimodalData, Training, matched_accuracy
from pyro_mmlda.datasets import make_smart_house
from pyro_mmlda.start.memberships import Start


def start_of(estimator, X):
    """The clusters at which a fit with the same seed begins."""
    with (blank := estimator._blank())._isolated():
        problem = blank._pose(X)
        return Start.find(problem.rows, problem.structure).members


def categories(options):
    """matched accuracy of the start, of the fit, and of tomotopy's LDA (3 seeds at most)"""
    rows = []
    for name in [*(REAL_SETS if options.data else []), "digits", "house4", "house9"]:
        for seed in range(options.seeds):
            data = load(name, options, seed)
            fit = DeepMMLDA(data.concepts, data.n_topics, random_state=seed).fit(data.X)
            first = start_of(fit, data.X)
            for concept, accuracy in data.accuracies(fit).items():
                truth, row = data.labels[concept], {"set": name, "concept": concept}
                row |= {"start": matched_accuracy(truth, first[concept].argmax(1)), "fit": accuracy}
                if seed < 3 and name in REAL_SETS and name != "newsgroups20":
                    own = {m: data.X[m] for m in data.concepts[concept].modalities}
                    peer, _ = peers.tomotopy_lda(peers.joined(own, seed), truth.nunique(), seed)
                    row["tomotopy"] = matched_accuracy(truth, peers.largest_topics(peer))
                rows.append(row)
    return pd.DataFrame(rows).groupby(["set", "concept"], sort=False).mean()


def hierarchy(options):
    """share of wrong categories on the smart house, over its concepts"""
    rows = []
    for name in "house4", "house9":
        for seed in range(options.seeds):
            data = load(name, options, seed)
            joint = DeepMMLDA(data.concepts, data.n_topics, random_state=seed).fit(data.X)
            for concept, accuracy in data.accuracies(joint).items():
                own = {m: data.X[m] for m in data.concepts[concept].modalities}
                alone = DeepMMLDA(
                    data.concepts[concept].n_categories, random_state=seed
                ).fit_predict(own)
                separate = matched_accuracy(data.labels[concept], alone)
                rows.append({"set": name, "separate": 1 - separate, "joint": 1 - accuracy})
    table = pd.DataFrame(rows).groupby("set").mean()
    return table.assign(fewer=1 - table["joint"] / table["separate"])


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
    run(categories, hierarchy, cross_modal)
