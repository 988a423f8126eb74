"""Deep-mMLDA's speed beside tomotopy and plain Pyro, in one run."""

import time

import numpy as np
import pandas as pd
import torch
from pyro import poutine

from benchmarks import peers
from benchmarks.common import completion_perplexity, load, median_seconds, run, timed
from pyro_mmlda import DeepMMLDA, GibbsMMLDA, Sampling, Training, matched_accuracy, nmi


def warm_up():
    """A process's first fit also loads compiled kernels and PyTorch's optimisers."""
    for estimator in DeepMMLDA, GibbsMMLDA:
        estimator(3).fit(np.eye(200))


def _race(train, test, n_topics, labels=None):
    peer, seconds = peers.tomotopy_lda(train, n_topics)
    found = {
        "tomotopy": (seconds, peers.topic_matrix(peer, train.shape[1]), peers.largest_topics(peer))
    }
    ours = {
        "DeepMMLDA": DeepMMLDA(n_topics, device="cpu", random_state=0),
        "GibbsMMLDA, 1 chain": GibbsMMLDA(n_topics, sampling=Sampling(chains=1), random_state=0),
    }
    for name, estimator in ours.items():
        seconds = np.median([timed(estimator.fit, train)[1] for _ in range(3)])
        found[name] = seconds, estimator.components_["x"], estimator.predict(train)
    rows = {
        name: {"seconds": seconds, "times faster": found["tomotopy"][0] / seconds}
        | {"perplexity": completion_perplexity(topics, test)}
        | ({} if labels is None else {"NMI": nmi(labels, largest)})
        for name, (seconds, topics, largest) in found.items()
    }
    return pd.DataFrame(rows).T


def newsgroups(options):
    """20 topics, against 500 sweeps of tomotopy with 2 workers"""
    train, test = (load("newsgroups20", options, split=split) for split in ("train", "test"))
    return _race(train.X["words"], test.X["words"], 20, train.labels["newsgroup"])


def newsgroups_seeds(options):
    """the same fit of DeepMMLDA, by seed"""
    train, test = (load("newsgroups20", options, split=split) for split in ("train", "test"))
    rows = []
    for seed in range(options.seeds):
        fit, seconds = timed(DeepMMLDA(20, device="cpu", random_state=seed).fit, train.X)
        perplexity = completion_perplexity(fit.components_["words"], test.X["words"])
        rows.append((seconds, perplexity, nmi(train.labels["newsgroup"], fit.predict(train.X))))
    return pd.DataFrame(rows, columns=["seconds", "perplexity", "NMI"]).agg(["min", "mean", "max"])


def other_corpora(options):
    """the same with 100 topics, and on joined modalities with a quarter of the rows held out"""
    train, test = (load("newsgroups20", options, split=s).X["words"] for s in ("train", "test"))
    tables = {"newsgroups20, 100": _race(train, test, 100)}
    for name, n_topics in ("three_sources", 6), ("cora", 7):
        counts = peers.joined(load(name, options).X)
        held_out = np.random.default_rng(0).random(counts.shape[0]) < 0.25
        tables[name] = _race(counts[~held_out], counts[held_out], n_topics)
    return pd.concat(tables)


def step_seconds(data, n_epochs, **options):
    """The median step of a real fit to the smart house, whose epoch is one step."""
    clock = []
    training = Training(
        n_epochs,
        early_stopping=False,
        callbacks=[lambda _: clock.append(time.perf_counter())],
        **options,
    )
    fit = DeepMMLDA(
        data.concepts, data.n_topics, training=training, device="cpu", random_state=0
    ).fit(data.X)
    return np.median(np.diff(clock)[training.pretraining_steps :]), fit


def smart_house(options):
    """9 inputs, against 2,500 epochs of the same model under plain SVI"""
    data = load("house9", options)
    svi, batch = peers.plain_svi(data)
    plain, ours, fits = [], [], []
    # In turns, so that a change in the machine's load falls on both.
    for seed in range(5):
        plain += [timed(svi.step, batch)[1] for _ in range(500)]
        ours.append(step_seconds(data, 150)[0])
        fits.append(
            timed(
                DeepMMLDA(data.concepts, data.n_topics, device="cpu", random_state=seed).fit, data.X
            )
        )
    nodes = poutine.trace(svi.guide).get_trace
    with torch.no_grad():
        means = {
            c: sum(nodes(batch).nodes[f"z_{c}"]["fn"].mean for _ in range(50))
            for c in data.concepts
        }
    table = pd.DataFrame(
        {
            "step, ms": [1000 * np.median(plain), 1000 * np.median(ours)],
            "fit, s": [sum(plain), np.mean([seconds for _, seconds in fits])],
            "accuracy": [
                np.mean([matched_accuracy(data.labels[c], z.argmax(1)) for c, z in means.items()]),
                np.mean([list(data.accuracies(fit).values()) for fit, _ in fits]),
            ],
        },
        index=["plain SVI", "DeepMMLDA"],
    )
    table.loc["ratio"] = table.iloc[0] / table.iloc[1]
    return table


def compiled_step(options):
    """a step on the 9-input smart house once it is traced and compiled"""
    data = load("house9", options)
    (step, fit), seconds = timed(step_seconds, data, 500, capture=True)
    svi, batch = peers.plain_svi(data)
    plain = median_seconds(lambda: svi.step(batch), 200)
    eager = step_seconds(data, 500)[1]
    return pd.Series(
        {
            "plain SVI, ms": 1000 * plain,
            "compiled, ms": 1000 * step,
            "ratio": plain / step,
            "seconds to compile": seconds - 500 * step,
            "last loss, compiled": fit.history_["loss"].iloc[-20:].mean(),
            "last loss, eager": eager.history_["loss"].iloc[-20:].mean(),
        }
    )


def transform(options):
    """the newsgroups20 test rows, and one of them"""
    train, test = (load("newsgroups20", options, split=s).X["words"] for s in ("train", "test"))
    peer, _ = peers.tomotopy_lda(train, 20)
    documents = [peer.make_doc(words or ["0"]) for words in peers.documents(test)]
    fit, row = DeepMMLDA(20, device="cpu", random_state=0).fit(train), test[[0]]
    batch = fit._batcher(fit.schema_.check(row)).whole()
    with torch.no_grad():
        bare = median_seconds(lambda: fit.guide_.evidence(batch), 300)
    table = pd.DataFrame(
        {
            "ours, ms": [
                median_seconds(lambda: fit.transform(test)),
                median_seconds(lambda: fit.transform(row), 300),
            ],
            "other, ms": [timed(peer.infer, documents, workers=2)[1], bare],
        },
        index=["all rows, against tomotopy's infer", "one row, against the bare encoder"],
    )
    return (1000 * table).assign(ratio=table["other, ms"] / table["ours, ms"])


if __name__ == "__main__":
    warm_up()
    run(newsgroups, newsgroups_seeds, other_corpora, smart_house, compiled_step, transform)
