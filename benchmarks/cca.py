"""GCCA, DCCA and DGCCA beside cca-zoo: `python -m benchmarks.cca --data DIR [part ...]`."""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from cca_zoo.deep.objectives import GCCALoss
from cca_zoo.linear import GCCA as ZooGCCA
from scipy import sparse
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.model_selection import train_test_split
from torch import nn

from pyro_mmlda import (
    DCCA,
    DGCCA,
    GCCA,
    DeepMMLDA,
    Training,
    component_correlations,
    matched_accuracy,
    mean_average_precision,
    recall_at_k,
)
from pyro_mmlda.cca import gcca_objective
from pyro_mmlda.datasets import make_smart_house
from pyro_mmlda.estimators.aligned import AlignedMMLDA

Views = dict[str, np.ndarray]
Row = dict[str, Any]

SEEDS = range(3)
MFEAT_VIEWS = ["fou", "kar", "zer", "fac", "pix", "mor"]
SHAPES = [(3, 16, 2048), (3, 16, 256), (6, 64, 256), (3, 128, 256), (6, 16, 200), (2, 4, 32)]


class Split(NamedTuple):
    train: Views
    test: Views
    labels: np.ndarray
    """Of the test rows."""


class ZooDGCCA:
    """cca-zoo's loss in a plain loop (its own needs Lightning), then its linear GCCA."""

    def __init__(self, seed: int, n_epochs: int = 100) -> None:
        self.seed, self.n_epochs = seed, n_epochs

    def fit(self, X: Views) -> "ZooDGCCA":
        torch.manual_seed(self.seed)
        self.networks = nn.ModuleList(self._network(x.shape[1]) for x in X.values())
        optimiser, loss = torch.optim.Adam(self.networks.parameters(), 1e-3), GCCALoss()
        views = [torch.from_numpy(x).float() for x in X.values()]
        for _ in range(self.n_epochs):
            for rows in torch.randperm(len(views[0])).split(200):
                optimiser.zero_grad()
                loss([f(x[rows]) for f, x in zip(self.networks, views, strict=True)]).backward()
                optimiser.step()
        self.projection = ZooGCCA(10).fit(self._encode(X))
        return self

    def transform(self, X: Views) -> Views:
        return dict(zip(X, self.projection.transform(self._encode(X)), strict=True))

    @torch.no_grad()
    def _encode(self, X: Views) -> list[np.ndarray]:
        pairs = zip(self.networks, X.values(), strict=True)
        return [f(torch.from_numpy(x).float()).double().numpy() for f, x in pairs]

    @staticmethod
    def _network(width: int) -> nn.Module:
        hidden = nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(256, 10))


def mfeat(data: Path, n_views: int, seed: int) -> Split:
    """A stratified 60/20/20 split. The middle part is unused: each fit holds out its own rows."""
    digits = pd.read_csv(data / "uci_mfeat/labels.csv")["digit"].to_numpy()
    rows = np.arange(len(digits))
    train, rest = train_test_split(rows, train_size=0.6, stratify=digits, random_state=seed)
    _, test = train_test_split(rest, train_size=0.5, stratify=digits[rest], random_state=seed)
    X = {v: np.load(data / f"uci_mfeat/{v}.npy").astype(float) for v in MFEAT_VIEWS[:n_views]}
    X = {name: (x - x[train].mean(0)) / x[train].std(0) for name, x in X.items()}
    return Split(take(X, train), take(X, test), digits[test])


def take(X: dict[str, Any], rows: np.ndarray) -> Views:
    return {name: x[rows] for name, x in X.items()}


def ranking(queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    return np.argsort(-cosine_similarity(queries, gallery), axis=1)


def measure(estimator: Any, split: Split) -> Row:
    start = time.perf_counter()
    estimator.fit(split.train)
    seconds = time.perf_counter() - start
    Z, labels = estimator.transform(split.test), split.labels
    rankings = [ranking(a, b) for a, b in itertools.permutations(Z.values(), 2)]
    return {
        "correlation": component_correlations(Z)[:10].sum(),
        "mAP": np.mean([mean_average_precision(ids, labels, labels) for ids in rankings]),
        "recall@10": np.mean([recall_at_k(ids, 10) for ids in rankings]),
        "seconds": seconds,
    }


def mean(rows: Iterator[Row]) -> Row:
    return pd.DataFrame(rows).mean().to_dict()


def on_mfeat(data: Path, methods: dict[str, Callable[[int], Any]]) -> Iterator[Row]:
    for n_views, (method, create) in itertools.product((3, 6), methods.items()):
        runs = (measure(create(seed), mfeat(data, n_views, seed)) for seed in SEEDS)
        yield {"views": n_views, "method": method} | mean(runs)


def quality(data: Path) -> Iterator[Row]:
    """Retrieval on uci_mfeat."""
    runs = (measure(GCCA(10), mfeat(data, 3, seed)) for seed in SEEDS)
    yield {"views": 3, "method": "GCCA(10)"} | mean(runs)
    yield from on_mfeat(
        data,
        {
            "DGCCA(10)": lambda seed: DGCCA(10, random_state=seed),
            "DGCCA(32, partner)": lambda seed: DGCCA(32, goal="partner", random_state=seed),
        },
    )


def missing(data: Path) -> Iterator[Row]:
    """uci_mfeat with 30% of each view's training rows missing."""
    for n_views, complete_only in itertools.product((3, 6), (False, True)):
        runs = (
            measure(DGCCA(10, random_state=s), with_gaps(mfeat(data, n_views, s), s, complete_only))
            for s in SEEDS
        )
        yield {"views": n_views, "rows": "complete" if complete_only else "all"} | mean(runs)


def with_gaps(split: Split, seed: int, complete_only: bool) -> Split:
    rng = np.random.default_rng(seed)
    lost = {name: rng.permutation(len(x)) < 0.3 * len(x) for name, x in split.train.items()}
    if complete_only:
        return split._replace(train=take(split.train, ~np.any(list(lost.values()), 0)))
    gapped = {name: np.where(lost[name][:, None], np.nan, x) for name, x in split.train.items()}
    return split._replace(train=gapped)


def wikipedia(data: Path) -> Iterator[Row]:
    """Class mAP on wikipedia_crossmodal's standard split, with SIFT histograms as published."""
    folder = data / "wikipedia_crossmodal"
    table, sift = pd.read_csv(folder / "labels.csv"), sparse.load_npz(folder / "sift.npz").toarray()
    X = {"image": sift / sift.sum(1, keepdims=True), "text": np.load(folder / "text_topics.npy")}
    train = (table["split"] == "train").to_numpy()
    labels = table["category"].to_numpy()[~train]

    def both_ways(estimator: Any) -> Row:
        image, text = estimator.fit(take(X, train)).transform(take(X, ~train)).values()
        return {
            "image to text": mean_average_precision(ranking(image, text), labels, labels),
            "text to image": mean_average_precision(ranking(text, image), labels, labels),
        }

    # The 10 topic proportions sum to 1, which leaves linear CCA 9 components.
    yield {"method": "GCCA(9, ridge=0)"} | both_ways(GCCA(9, ridge=0))
    for kind, n_components in [(GCCA, 9), (DCCA, 10), (DGCCA, 10)]:
        runs = (both_ways(kind(n_components, random_state=seed)) for seed in SEEDS)
        yield {"method": f"{kind.__name__}({n_components})"} | mean(runs)


def loss_speed(data: Path) -> Iterator[Row]:
    """Milliseconds for the loss and its gradient: the median of alternating runs."""
    torch.manual_seed(0)
    for n_views, width, n_rows in SHAPES:
        views = [torch.randn(n_rows, width, requires_grad=True) for _ in range(n_views)]
        runs = [time_both_losses(views) for _ in range(7 if n_rows > 1000 else 101)]
        ours, theirs = 1000 * np.median(runs, 0)
        shape = {"views": n_views, "outputs": width, "rows": n_rows}
        yield shape | {"ours": ours, "cca-zoo": theirs, "ratio": theirs / ours}


def time_both_losses(views: list[torch.Tensor]) -> tuple[float, float]:
    start = time.perf_counter()
    gcca_objective(views, views[0].shape[1], ridge=1e-6).backward()
    middle = time.perf_counter()
    GCCALoss(1e-6)(views).backward()
    return middle - start, time.perf_counter() - middle


def fit_speed(data: Path) -> Iterator[Row]:
    """Whole fits on uci_mfeat."""
    brief = Training(max_epochs=8, early_stopping=False)
    # PyTorch imports much on its first optimiser step.
    DGCCA(2, training=brief).fit(mfeat(data, 3, 0).test)
    yield from on_mfeat(
        data,
        {
            "DGCCA(10)": lambda seed: DGCCA(10, random_state=seed),
            "DGCCA(10), 8 epochs": lambda seed: DGCCA(10, training=brief, random_state=seed),
            "cca-zoo, 100 epochs": ZooDGCCA,
            "cca-zoo, 30 epochs": lambda seed: ZooDGCCA(seed, 30),
        },
    )


def alignment(data: Path) -> Iterator[Row]:
    """Deep-mMLDA's accuracy with and without the GCCA factor: mean (standard error) of 10 seeds."""

    def accuracies(kind: type[DeepMMLDA], inputs: int, seed: int) -> Row:
        house = make_smart_house(inputs=inputs, random_state=seed)
        fit = kind(house.concepts, house.n_topics, random_state=seed).fit(house.X)
        levels = {"object": "object", "motion": "motion", "topic": None}
        return {
            name: matched_accuracy(house.labels[name], fit.predict(house.X, level))
            for name, level in levels.items()
        }

    for inputs in (4, 9):
        for kind in (DeepMMLDA, AlignedMMLDA):
            runs = pd.DataFrame(accuracies(kind, inputs, seed) for seed in range(10))
            cells = {name: f"{runs[name].mean():.3f} ({runs[name].sem():.3f})" for name in runs}
            yield {"inputs": inputs, "model": kind.__name__} | cells


PARTS = {
    part.__name__: part for part in (quality, missing, wikipedia, loss_speed, fit_speed, alignment)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {list(PARTS)}")
    print(f"PyTorch threads: {torch.get_num_threads()}")
    for name in arguments.parts or PARTS:
        table = pd.DataFrame(PARTS[name](arguments.data))
        print(f"\n{PARTS[name].__doc__}\n{table.round(3).to_string(index=False)}", flush=True)


if __name__ == "__main__":
    main()
