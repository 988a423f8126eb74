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
    DeepMMLDA(3).fit(np.eye(200))
    GibbsMMLDA(3, sampling=Sampling(1, 30, 4)).fit(100 * np.eye(200))


def _race(train, test, n_topics, labels=None, with_gibbs=True):
    peer, seconds = peers.tomotopy_lda(train, n_topics)
    found = {
        "tomotopy": (seconds, peers.topic_matrix(peer, train.shape[1]), peers.largest_topics(peer))
    }
    ours = {
        "DeepMMLDA": DeepMMLDA(n_topics, device="cpu", random_state=0),
        "GibbsMMLDA, 1 chain": GibbsMMLDA(n_topics, sampling=Sampling(1, 100, 100), random_state=0),
    }
    for name, estimator in list(ours.items())[: 1 + with_gibbs]:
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
    """the same on joined modalities, with a quarter of the rows held out"""
    tables = {}
    for name, n_topics in ("three_sources", 6), ("cora", 7):
        counts = peers.joined(load(name, options).X)
        held_out = np.random.default_rng(0).random(counts.shape[0]) < 0.25
        tables[name] = _race(counts[~held_out], counts[held_out], n_topics)
    return pd.concat(tables)


def many_topics(options):
    """newsgroups20 with 100 and 500 topics, scored on 2,000 test rows"""
    train, test = (load("newsgroups20", options, split=s).X["words"] for s in ("train", "test"))
    return pd.concat({n: _race(train, test[:2000], n, with_gibbs=False) for n in (100, 500)})


def step_seconds(data, n_epochs):
    """The median step of a real fit to the smart house, whose epoch is one step."""
    clock = []
    training = Training(
        n_epochs,
        early_stopping=False,
        callbacks=[lambda _: clock.append(time.perf_counter())],
    )
    DeepMMLDA(data.concepts, data.n_topics, training=training, device="cpu", random_state=0).fit(
        data.X
    )
    return np.median(np.diff(clock[-n_epochs:]))


def smart_house(options):
    """9 inputs, against 2,500 epochs of the same model under plain SVI"""
    data = load("house9", options)
    svi, batch = peers.plain_svi(data)
    plain, ours, fits = [], [], []
    # In turns, so that a change in the machine's load falls on both.
    for seed in range(5):
        plain += [timed(svi.step, batch)[1] for _ in range(500)]
        ours.append(step_seconds(data, 150))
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


def transform(options):
    """the newsgroups20 test rows, against tomotopy's infer"""
    train, test = (load("newsgroups20", options, split=s).X["words"] for s in ("train", "test"))
    peer, _ = peers.tomotopy_lda(train, 20)
    documents = [peer.make_doc(words or ["0"]) for words in peers.documents(test)]
    fit = DeepMMLDA(20, device="cpu", random_state=0).fit(train)
    ours = median_seconds(lambda: fit.transform(test))
    theirs = timed(peer.infer, documents, workers=2)[1]
    return pd.Series(
        {"ours, ms": 1000 * ours, "tomotopy, ms": 1000 * theirs, "ratio": theirs / ours}
    )


def one_row(options):
    """microseconds of transform, and of the guide's networks alone on a ready batch"""
    news, house = load("newsgroups20", options).X["words"], load("house9", options)
    lda = DeepMMLDA(20, device="cpu", random_state=0).fit(news)
    mmlda = DeepMMLDA(house.concepts, device="cpu", random_state=0).fit(house.X)
    scene = {name: x[[0]].toarray() for name, x in house.X.items()}
    found = {
        "newsgroups20, sparse": _time_row(lda, news[[0]]),
        "9 inputs, dense": _time_row(mmlda, scene),
    }
    table = pd.DataFrame(found).T
    return table.assign(ratio=table["transform"] / table["encoder"])


def _time_row(fit, row, repeats=2000):
    # A batch keeps the square roots that the encoder takes, so each call needs a new one.
    batches = [fit._batcher(fit.schema_.check(row)).whole() for _ in range(repeats + 1)]
    used = batches[-1]
    with torch.no_grad():
        seconds = {
            "encoder": median_seconds(lambda: fit.guide_.evidence(batches.pop()), repeats),
            "encoder, roots kept": median_seconds(lambda: fit.guide_.evidence(used), repeats),
        }
    return 1e6 * pd.Series(
        seconds | {"transform": median_seconds(lambda: fit.transform(row), repeats)}
    )


if __name__ == "__main__":
    warm_up()
    run(newsgroups, newsgroups_seeds, other_corpora, many_topics, smart_house, transform, one_row)
