"""How well RSB-mMLDA finds the number of topics and categories."""

import pandas as pd

from benchmarks.common import load, panel_problems, run
from pyro_mmlda import RSBMMLDA, Concept
from pyro_mmlda.datasets import make_planted


def topics(options):
    """runs that find the planted count within 1, or 3 for 30; 3 concepts of 10 categories"""
    variations = {
        "25 rows a topic": (25, 40),
        "rows 10x longer": (25, 400),
        "10x more rows": (250, 40),
    }
    rows = []
    for variation, (rows_each, n_tokens) in variations.items():
        for n_topics in 1, 3, 8, 17, 30, "independent":
            size, noise, truth = (
                (8, 1.0, 1) if n_topics == "independent" else (n_topics, 0.1, n_topics)
            )
            found = pd.Series(
                RSBMMLDA(planted.concepts, random_state=seed).fit(planted.X).n_topics_
                for seed in range(options.seeds)
                for planted in [
                    make_planted(
                        rows_each * size,
                        size,
                        10,
                        noise=noise,
                        n_tokens=n_tokens,
                        random_state=seed,
                    )
                ]
            )
            within = ((found - truth).abs() <= max(1, truth // 10)).sum()
            rows.append((variation, n_topics, found.min(), found.max(), within))
    return pd.DataFrame(rows, columns=["data", "planted", "least", "most", "runs within"])


def categories(options):
    """counts found under "auto", beside the planted count or the number of classes"""
    rows = []
    for seed in range(options.seeds):
        for size in 5, 10, 25:
            planted = make_planted(25 * size, size, size, 1, random_state=seed)
            rows.append(
                ("planted", size, RSBMMLDA("auto", random_state=seed).fit(planted.X).n_topics_)
            )
    problems = [(name, data) for name, _, data in panel_problems(options)]
    for name, data in [*problems, ("house9", load("house9", options))]:
        concepts = {c: Concept("auto", concept.modalities) for c, concept in data.concepts.items()}
        for seed in range(min(3, options.seeds)):
            fit = RSBMMLDA(concepts, likelihoods=data.likelihoods(), random_state=seed).fit(data.X)
            rows += [
                (f"{name} {c}", data.concepts[c].n_categories, n)
                for c, n in fit.n_categories_.items()
            ]
    table = pd.DataFrame(rows, columns=["set", "classes", "found"])
    return table.groupby(["set", "classes"], sort=False)["found"].agg(["min", "max"])


if __name__ == "__main__":
    run(topics, categories)
