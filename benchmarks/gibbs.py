"""The Gibbs sampler's speed, convergence and accuracy."""

import os
import pickle
import subprocess
import sys
import tracemalloc
import warnings
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from benchmarks.common import completion_perplexity, load, run, timed
from benchmarks.speed import warm_up
from pyro_mmlda import Concept, GibbsMMLDA, Sampling

# The data's alpha and beta, its features, and a row's tokens.
LDA_CASES = [
    (0.1, 0.1, 100, 150),
    (0.3, 0.3, 60, 150),
    (0.5, 0.1, 100, 150),
    (0.3, 0.1, 200, 150),
    (0.5, 0.1, 500, 150),
    (0.3, 0.5, 50, 150),
    (0.3, 0.3, 100, 3000),
]
RELEASE_LENGTHS = 4, 500, 200, 10


def make_lda(alpha, beta, n_features, n_tokens, n_rows=400, n_topics=5, seed=0):
    rng = np.random.default_rng(seed)
    phi = rng.dirichlet([beta] * n_features, n_topics)
    return rng.multinomial(n_tokens, rng.dirichlet([alpha] * n_topics, n_rows) @ phi)


def in_version(folder, **job):
    """The answer of `job.py`, in a process that imports the package from this folder."""
    script = Path(__file__).with_name("job.py")
    answer = subprocess.run(
        [sys.executable, script],
        input=pickle.dumps(job),
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(folder.resolve())},
        check=True,
    )
    return pickle.loads(answer.stdout)


def versions(options):
    found = {"now": Path(__file__).parents[1], "release": options.release}
    return {name: folder for name, folder in found.items() if folder}


def convergence(options):
    """400 rows from 5 topics: defaults against --release with Sampling(4, 500, 200, 10)"""
    rows = []
    for case in LDA_CASES:
        for seed in range(options.seeds):
            row = dict(zip(["alpha", "beta", "features", "tokens"], case, strict=True))
            for name, folder in versions(options).items():
                lengths = RELEASE_LENGTHS if name == "release" else ()
                X = make_lda(*case, seed=seed)
                found = in_version(folder, X=X, n_topics=5, lengths=lengths, seed=seed)
                phi = az.convert_to_dataset(found["phi"])
                row |= {
                    f"{name}: CPU seconds": found["fit"],
                    f"{name}: R-hat of 95%": np.quantile(az.rhat(phi)["x"], 0.95),
                    f"{name}: ESS of 95%": np.quantile(az.ess(phi)["x"], 0.05),
                }
            rows.append(row)
    return pd.DataFrame(rows).groupby(list(rows[0])[:4], sort=False).median()


def scoring(options):
    """CPU seconds of score on 20,000 rows of 100 tokens, against --release"""
    rows = {}
    for n_topics in 5, 20:
        X = make_lda(0.1, 0.1, 200, 100, 20_000, n_topics)
        job = {"X": X[:1500], "n_topics": n_topics, "lengths": (1, 50, 50), "scored": X}
        rows[f"{n_topics} topics"] = {
            name: in_version(folder, **job)["score"] for name, folder in versions(options).items()
        }
    return pd.DataFrame(rows).T


def two_layers(options):
    """17 topics over 25 categories on newsgroups20, against PAModel given as long; 2 threads"""
    import tomotopy

    from benchmarks import peers

    train, test = (load("newsgroups20", options, split=s).X["words"] for s in ("train", "test"))
    sampling = Sampling(1, 100, 100, threads=2)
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
    """one chain on the 9-input smart house, of which the first half is warm-up, and the defaults"""
    data, rows = load("house9", options), {}
    samplings = {2 * n: Sampling(1, n, n) for n in (5, 25, 100, 1000)} | {"default": Sampling()}
    for n_sweeps, sampling in samplings.items():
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
            "R-hat": fit.diagnostics_["r_hat"].max(),
        } | data.accuracies(fit)
    return pd.DataFrame(rows).T


def robot(options):
    """serket_object_motion; without weights it has 45,000 tokens a row"""
    data, rows = load("serket_object_motion", options), []
    for weights in "auto", None:
        for seed in range(options.seeds if weights else 1):
            estimator = GibbsMMLDA(
                data.concepts,
                10,
                weights=weights,
                sampling=Sampling(2, 100, 100),
                random_state=seed,
            )
            fit, seconds = timed(estimator.fit, data.X)
            rows.append({"weights": str(weights), "seconds": seconds} | data.accuracies(fit))
        tracemalloc.start()
        estimator.fit(data.X)
        rows[-1]["NumPy's peak, MB"] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
    return pd.DataFrame(rows).groupby("weights").mean()


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    warm_up()
    run(convergence, scoring, two_layers, sweeps, robot)
