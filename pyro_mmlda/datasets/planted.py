"""Counts with a known number of topics and categories."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.structure import Concept
from pyro_mmlda.datasets.dataset import Dataset


def make_planted(
    n_rows: int,
    n_topics: int,
    n_categories: int,
    n_concepts: int = 3,
    *,
    noise: float = 0.1,
    n_tokens: int = 40,
    n_features: int = 60,
    random_state: int = 0,
) -> Dataset:
    """Simulate rows that each have one topic and, in each concept, one category.

    A topic has a usual category in each concept, and any two topics differ in at least two.

    Args:
        n_rows: The number of rows.
        n_topics: The number of topics.
        n_categories: The number of categories in each concept.
        n_concepts: The number of concepts.
        noise: The chance that a row's category is random. 1 makes the concepts independent.
        n_tokens: The total of each row in each modality.
        n_features: The number of columns of each modality.
        random_state: The seed.

    Returns:
        A `Dataset` of counts, in which concept "c0" has the modality "m0", and so on.

    >>> list(make_planted(30, n_topics=3, n_categories=4).X)
    ['m0', 'm1', 'm2']
    """
    rng = np.random.default_rng(random_state)
    codes = _usual_categories(n_topics, n_categories, n_concepts, rng)
    topics = rng.permutation(n_rows) % n_topics
    X, concepts, labels = {}, {}, {}
    for concept in range(n_concepts):
        strays = rng.integers(n_categories, size=n_rows)
        categories = np.where(rng.random(n_rows) < noise, strays, codes[topics, concept])
        components = rng.dirichlet(np.full(n_features, 0.2), n_categories)
        X[f"m{concept}"] = pd.DataFrame(rng.multinomial(n_tokens, components[categories]))
        concepts[f"c{concept}"] = Concept(n_categories, [f"m{concept}"])
        labels[f"c{concept}"] = categories
    return Dataset(X, concepts, n_topics, pd.DataFrame(labels | {"topic": topics}))


def make_tree(
    n_rows: int,
    sizes: Sequence[int],
    n_children: int = 3,
    *,
    noise: float = 0.05,
    n_tokens: int = 40,
    n_features: int = 60,
    random_state: int = 0,
) -> Dataset:
    """Simulate a tree of concepts, each of which has one modality.

    Each category has a usual category in every child concept.

    Args:
        n_rows: The number of rows.
        sizes: The number of categories at each level, from the top.
        n_children: The number of children of each concept above the lowest level.
        noise: The chance that a row's category in a child is random.
        n_tokens: The total of each row in each modality.
        n_features: The number of columns of each modality.
        random_state: The seed.

    Returns:
        A `Dataset` of counts. The top concept is "c", its children are "c0", "c1" and so on, and
        theirs begin with "c0.0". The modalities have "m" in place of "c".

    >>> make_tree(30, sizes=[3, 4]).concepts["c"].children
    ['c0', 'c1', 'c2']
    """
    rng = np.random.default_rng(random_state)
    X, concepts, labels = {}, {}, {}

    def plant(path: tuple[int, ...], categories: Array) -> str:
        name, size = ".".join(map(str, path)), sizes[len(path)]
        components = rng.dirichlet(np.full(n_features, 0.2), size)
        X[f"m{name}"] = pd.DataFrame(rng.multinomial(n_tokens, components[categories]))
        children = []
        for lower in sizes[len(path) + 1 : len(path) + 2]:
            for child, usual in enumerate(_usual_categories(size, lower, n_children, rng).T):
                strays = rng.integers(lower, size=n_rows)
                found = np.where(rng.random(n_rows) < noise, strays, usual[categories])
                children.append(plant((*path, child), found))
        concepts[f"c{name}"] = Concept(size, [f"m{name}"], children=children)
        labels[f"c{name}"] = categories
        return f"c{name}"

    plant((), rng.permutation(n_rows) % sizes[0])
    return Dataset(X, concepts, None, pd.DataFrame(labels))


def _usual_categories(
    n_topics: int, n_categories: int, n_concepts: int, rng: np.random.Generator
) -> Array:
    if n_topics <= n_categories:
        return np.column_stack([rng.permutation(n_categories) for _ in range(n_concepts)])
    stems = np.array(list(itertools.product(range(n_categories), repeat=n_concepts - 1)))
    if len(stems) < n_topics:
        raise ValueError(f"These concepts can tell apart only {len(stems)} topics, not {n_topics}.")
    stems = rng.permutation(stems)[:n_topics]
    # A check digit makes any two codes differ in two places.
    return np.column_stack([stems, stems.sum(1) % n_categories])
