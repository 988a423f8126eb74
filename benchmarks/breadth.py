"""Seconds for every public method, on inputs of very different shapes."""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import io, sparse

import pyro_mmlda as pm
from benchmarks.common import run, timed
from benchmarks.speed import warm_up

SHAPES = {
    "small dense narrow": (200, 20, np.asarray),
    "small sparse wide": (200, 20_000, sparse.csr_array),
    "large dense narrow": (20_000, 20, np.asarray),
    "large sparse wide": (5000, 10_000, sparse.csr_array),
}
CONCEPTS = {name: pm.Concept(8, [name]) for name in "ab"}


def _data(n_rows, width, form):
    rng = np.random.default_rng(0)
    classes = rng.integers(8, size=(n_rows, 1))
    X = {}
    for name in CONCEPTS:
        ranks = (width ** rng.random((n_rows, 50))).astype(int) - 1
        columns = np.array([rng.permutation(width) for _ in range(8)])[classes, ranks].ravel()
        counts = sparse.csr_array(
            (np.ones(len(columns)), (np.repeat(range(n_rows), 50), columns)), (n_rows, width)
        )
        X[name] = counts.toarray() if form is np.asarray else counts
    return pm.MultimodalData(X)


def _topic_calls(fit, X):
    few = X[:200]
    calls = {
        "transform": lambda: fit.transform(X),
        "predict": lambda: fit.predict(X, "a"),
        "predict_modality": lambda: fit.predict_modality(X, "b"),
        "inverse_transform, 200": lambda: fit.inverse_transform(np.full((200, 8), 1 / 8), "a", "a"),
        "score": lambda: fit.score(X),
        "perplexity": lambda: fit.perplexity(X),
        "sample, 200": lambda: fit.sample(200),
        "build, 200": lambda: fit.build(few),
        "summary": fit.summary,
        "ground_words": lambda: pm.ground_words(fit, X, "a"),
        "to_arviz, 20 rows": lambda: fit.to_arviz(X, rows=slice(20), n_draws=20),
    }
    lacking = few.select(["a"])
    calls |= {
        "novelty": lambda: fit.novelty(X),
        "information_gain, 200": lambda: fit.information_gain(lacking),
        "sample given, 200": lambda: fit.sample(given=lacking),
    }
    if hasattr(fit, "partial_fit"):
        calls |= {
            "pareto_k, 200": lambda: fit.pareto_k(few),
            "partial_fit, 200": lambda: fit.partial_fit(few),
        }
    return calls


def _cca_calls(fit, X):
    return {
        "transform": lambda: fit.transform(X),
        "embed": lambda: fit.embed(X),
        "score": lambda: fit.score(X),
        "index and search, 200": lambda: fit.index(X.select("a")).search(X[:200].select("b"), 10),
    }


def _time_methods(estimator, X, path):
    calls = {"fit": lambda: estimator.fit(X)}
    calls |= (_cca_calls if hasattr(estimator, "embed") else _topic_calls)(estimator, X)
    calls |= {"save": lambda: estimator.save(path), "load": lambda: pm.load(path)}
    return {method: timed(call)[1] for method, call in calls.items()}


def methods(options):
    """two modalities of 50 tokens a row"""
    estimators = [
        kind(CONCEPTS, random_state=0) for kind in (pm.DeepMMLDA, pm.RSBMMLDA, pm.GibbsMMLDA)
    ]
    estimators += [kind(4, random_state=0) for kind in (pm.GCCA, pm.DCCA, pm.DGCCA)]
    columns = {}
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        for shape, size in SHAPES.items():
            X, path = _data(*size), Path(scratch, "model")
            times = {type(e).__name__: pd.Series(_time_methods(e, X, path)) for e in estimators}
            columns[shape] = pd.concat(times)
    return pd.DataFrame(columns)


def _planted(width, size=5, n_rows=500, n_tokens=50, seed=0):
    rng = np.random.default_rng(seed)
    classes = np.random.default_rng(0).integers(size, size=n_rows)
    return sparse.csr_array(rng.multinomial(n_tokens, rng.dirichlet([0.1] * width, size)[classes]))


def _among(width):
    """The same 90 columns, spread over so many."""
    x = _planted(90, n_rows=1000)
    return sparse.csr_array((x.data, x.indices * (width // 90), x.indptr), (1000, width))


def _modalities(count):
    return {f"m{n}": _planted(20, n_tokens=10, seed=n) for n in range(count)}


def _concepts(count):
    X = _modalities(count)
    return {name: pm.Concept(5, [name]) for name in X}, X


GROWN = {
    "90 columns, among 450,000": (lambda width: (5, _among(width)), 90, 450_000),
    "2,000 features, 20,000": (lambda width: (5, _planted(width)), 2000, 20_000),
    "100 categories, 1,000": (lambda size: (size, _planted(200, 10)), 100, 1000),
    "20 modalities, 200": (lambda count: (5, _modalities(count)), 20, 200),
    "4 concepts, 40": (_concepts, 4, 40),
}


def tenfold(options):
    """seconds of a default fit, before and after one size grows"""
    found = {}
    with warnings.catch_warnings(action="ignore"):
        for kind in pm.DeepMMLDA, pm.GibbsMMLDA:
            for name, (make, *sizes) in GROWN.items():
                problems = map(make, sizes)
                found[kind.__name__, name] = [
                    timed(kind(concepts, random_state=0).fit, X)[1] for concepts, X in problems
                ]
    table = pd.DataFrame(found, ["before", "after"]).T
    return table.assign(ratio=table["after"] / table["before"])


def readers(options):
    """read_matrix on 5,000 x 200 counts"""
    counts = _data(5000, 200, np.asarray).matrices["a"].astype(int)
    writers = {
        "x.csv": lambda path: np.savetxt(path, counts, "%d", ","),
        "x.npy": lambda path: np.save(path, counts),
        "x.npz": lambda path: sparse.save_npz(path, sparse.csr_array(counts)),
        "x.mtx": lambda path: io.mmwrite(path, sparse.coo_array(counts)),
        "x.mat": lambda path: io.savemat(path, {"x": counts}),
    }
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, write in writers.items():
            write(Path(scratch, name))
            found[name] = timed(pm.read_matrix, Path(scratch, name))[1]
    return pd.Series(found)


def new_process(options):
    """a whole Python process, once Numba's cache is filled"""
    scripts = {
        "import pyro, sklearn.cluster, pandas": "import pyro, sklearn.cluster, pandas",
        "from pyro_mmlda import DeepMMLDA": "from pyro_mmlda import DeepMMLDA",
        "pyro-mmlda --help": "from pyro_mmlda.cli.main import main; main(['--help'])",
        "and a first small fit": "import pyro_mmlda as m, numpy; m.DeepMMLDA(3).fit(numpy.eye(9))",
    }
    return pd.Series(
        {
            name: timed(subprocess.check_output, [sys.executable, "-c", s])[1]
            for name, s in scripts.items()
        }
    )


if __name__ == "__main__":
    warm_up()
    run(methods, tenfold, readers, new_process)
