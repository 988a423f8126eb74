"""The Gibbs sampler's speed and accuracy."""

import tracemalloc

import arviz as az
import numpy as np
import pandas as pd
import tomotopy

from benchmarks import peers
from benchmarks.common import completion_perplexity, load, run, timed
from benchmarks.speed import warm_up
from pyro_mmlda import Concept, GibbsMMLDA, Sampling


def two_layers(options):
    """17 topics over 25 categories on newsgroups20, against PAModel given as long; 2 threads"""
    train, test = (load("newsgroups20", options, split=s).X["words"] for s in ("train", "test"))
    sampling = Sampling(chains=1, threads=2)
    ours = GibbsMMLDA({"text": Concept(25, ["x"])}, 17, sampling=sampling, random_state=0)
    seconds = timed(ours.fit, train)[1]
    peer = peers.with_documents(tomotopy.PAModel(k1=17, k2=25, seed=0), train)
    peers.train(peer, 0)
    peer_seconds = 0
    while peer_seconds < seconds:
        peer_seconds += peers.train(peer, 5)
    runs = {
        "GibbsMMLDA": (seconds, sampling.warmup + sampling.draws, ours.components_["x"]),
        "PAModel": (peer_seconds, peer.global_step, peers.topic_matrix(peer, train.shape[1])),
    }
    return pd.DataFrame(
        {
            name: {
                "seconds": spent,
                "sweeps": sweeps,
                "million tokens/s": sweeps * train.sum() / spent / 1e6,
            }
            | {"perplexity": completion_perplexity(topics, test)}
            for name, (spent, sweeps, topics) in runs.items()
        }
    ).T


def sweeps(options):
    """one chain on the 9-input smart house, of which the first half is warm-up"""
    data, rows = load("house9", options), {}
    for n_sweeps in 10, 50, 200, 2000:
        sampling = Sampling(1, n_sweeps // 2, n_sweeps // 2)
        fit, seconds = timed(
            GibbsMMLDA(data.concepts, 17, sampling=sampling, random_state=0).fit, data.X
        )
        draws = fit.model_.features(fit.draws_.latents)["image"].numpy()
        effective = np.median(
            [az.ess(draws[:, :, topic, feature]) for topic, feature in np.ndindex(17, 20)]
        )
        rows[n_sweeps] = {
            "seconds": seconds,
            "ESS/s of psi phi": effective / seconds,
        } | data.accuracies(fit)
    return pd.DataFrame(rows).T


def robot(options):
    """serket_object_motion; without weights it has 45,000 tokens a row"""
    data, rows = load("serket_object_motion", options), []
    for weights in "auto", None:
        for seed in range(options.seeds if weights else 1):
            estimator = GibbsMMLDA(data.concepts, 10, weights=weights, random_state=seed)
            fit, seconds = timed(estimator.fit, data.X)
            rows.append({"weights": str(weights), "seconds": seconds} | data.accuracies(fit))
        tracemalloc.start()
        estimator.fit(data.X)
        rows[-1]["NumPy's peak, MB"] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
    return pd.DataFrame(rows).groupby("weights").mean()


if __name__ == "__main__":
    warm_up()
    run(two_layers, sweeps, robot)
