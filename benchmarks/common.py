"""The command line, the data sets and the measures that the topic benchmarks share."""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from pyro_mmlda import Concept, DeepMMLDA, matched_accuracy
from pyro_mmlda.datasets import load_digits, make_smart_house

PANEL = {
    "serket_object_motion": {"object": ["vision", "audio", "tactile"], "motion": ["motion"]},
    "three_sources": {"topic": ["bbc", "guardian", "reuters"]},
    "cora": {"subject": ["words", "links"]},
    "citeseq_pbmc": {"cell_type": ["rna", "protein"]},
    "newsgroups20": {"newsgroup": ["words"]},
    "bbc_segments": {"topic": ["part1", "part2", "part3", "part4"]},
    "msrc": {"object": ["colour_moments", "hog", "gist", "lbp", "centrist"]},
    "leaves": {"species": ["view1", "view2", "view3"]},
    "uci_mfeat": {"digit": ["fou", "fac", "kar", "pix", "zer", "mor"]},
    "wikipedia_crossmodal": {"category": ["sift", "text_topics"]},
    "prokaryotic": {"phenotype": ["genes", "proteome", "text"]},
    "reuters_languages": {"topic": ["english", "french", "german", "italian", "spanish"]},
}
SEVERAL_CONCEPTS = {
    "ur5_containers": {
        "color": ["look_camera"],
        "content": ["shake_audio", "drop_audio"],
        "weight": ["shake_effort", "pick_effort"],
    },
    "sinapov100": {"behaviour": ["haptic", "vibro"], "category": ["surf", "audio"]},
    "cad120": {"motion": ["skeleton"], "affordance": ["objects_mean", "skeleton_objects_mean"]},
}


@dataclass
class Labelled:
    X: dict
    concepts: dict
    n_topics: int | None
    labels: pd.DataFrame

    def likelihoods(self):
        """Counts are sparse here, and real values dense."""
        return {name: "gaussian" for name, x in self.X.items() if not sparse.issparse(x)}

    def alone(self, concept):
        """The flat problem of one concept."""
        own = self.concepts[concept]
        return Labelled({m: self.X[m] for m in own.modalities}, {concept: own}, None, self.labels)

    def fit(self, seed, estimator=DeepMMLDA, labels=None, **options):
        options |= {"likelihoods": self.likelihoods(), "random_state": seed}
        return estimator(self.concepts, self.n_topics, **options).fit(self.X, labels=labels)

    def accuracies(self, fit):
        return {c: matched_accuracy(self.labels[c], fit.predict(self.X, c)) for c in self.concepts}


def run(*parts):
    """Run the parts named on the command line, or all, and print the table that each returns."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=", ".join(by_name))
    parser.add_argument("--data", type=Path, help="the folder of real data sets")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--release", type=Path, help="the folder of a release to compare with")
    options = parser.parse_args()
    for name in options.parts or by_name:
        print(f"\n{name}: {by_name[name].__doc__}")
        print(by_name[name](options).round(3).to_string(), flush=True)


def load(name, options, seed=0, split="train"):
    """A built-in set, or a real one from --data."""
    if name == "digits" or name.startswith("house"):
        made = (
            load_digits()
            if name == "digits"
            else make_smart_house(inputs=int(name[-1]), random_state=seed)
        )
        X = {modality: sparse.csr_array(frame.to_numpy()) for modality, frame in made.X.items()}
        return Labelled(X, made.concepts, made.n_topics, made.labels)
    labels = pd.read_csv(folder(name, options) / "labels.csv")
    kept = (labels != "unknown").all(axis=1)
    if name == "newsgroups20":
        kept &= labels["split"] == split
    members, labels = (PANEL | SEVERAL_CONCEPTS)[name], labels[kept]
    X = {
        modality: read(folder(name, options) / modality)[kept.to_numpy()]
        for modalities in members.values()
        for modality in modalities
    }
    concepts = {c: Concept(labels[c].nunique(), modalities) for c, modalities in members.items()}
    return Labelled(X, concepts, None, labels)


def panel_problems(options):
    """Thirteen flat problems, each with its set's name and its concept's."""
    for name in [*(PANEL if options.data else []), "digits"]:
        data = load(name, options)
        yield name, (concept := next(iter(data.concepts))), data.alone(concept)


def folder(name, options):
    if options.data is None:
        raise SystemExit(f"This part needs --data, a folder that holds {name}/.")
    return options.data / name


def read(stem):
    if stem.with_suffix(".npz").exists():
        return sparse.csr_array(sparse.load_npz(stem.with_suffix(".npz")))
    values = np.load(stem.with_suffix(".npy"))
    are_proportions = stem.name == "text_topics"
    return sparse.csr_array(values) if are_proportions else values.reshape(len(values), -1)


def timed(function, *arguments, **options):
    """The result, and the seconds that it took."""
    begun = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - begun


def median_seconds(function, repeats=5):
    function()
    return np.median([timed(function)[1] for _ in range(repeats)])


def completion_perplexity(topics, counts):
    """Every library's (topics, features) matrix is scored by this one routine.

    Each row's counts are halved at random. Its proportions are fitted to the first half by 30 EM
    steps, which add 0.1 to each expected count, and the second half is scored.
    """
    entries = counts.tocoo()
    first = np.random.default_rng(0).binomial(entries.data.astype(int), 0.5)
    second, by_entry = entries.data - first, topics.T[entries.col]
    theta = np.full((counts.shape[0], len(topics)), 1 / len(topics))
    for _ in range(30):
        ratios = first / np.einsum("ek,ek->e", theta[entries.row], by_entry)
        theta = theta * (sparse.csr_array((ratios, entries.coords), counts.shape) @ topics.T) + 0.1
        theta /= theta.sum(1, keepdims=True)
    return np.exp(
        -second @ np.log(np.einsum("ek,ek->e", theta[entries.row], by_entry)) / second.sum()
    )
