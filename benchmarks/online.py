"""`partial_fit`: classes that arrive in turn, words that are taught, and a step's time."""

import copy

import numpy as np
import pandas as pd

from benchmarks.common import load, run, timed
from benchmarks.gibbs import in_version
from pyro_mmlda import RSBMMLDA, Concept, DeepMMLDA, matched_accuracy
from pyro_mmlda.datasets import make_smart_house

STREAMS = {
    "serket_object_motion": "object",
    "bbc_segments": "topic",
    "uci_mfeat": "digit",
    "house9": "topic",
}
"""The label by which each set's rows arrive. The house's is its activity."""


def arriving(options):
    """fitted on two classes, and then shown the others in turn; a fifth of the rows come last"""
    rows = [
        {"set": name} | row
        for name in (STREAMS if options.data else ["house9"])
        for seed in range(options.seeds)
        for row in stream(name, STREAMS[name], options, seed)
    ]
    return pd.DataFrame(rows).groupby(["set", "level", "rows a call"], sort=False).mean()


def stream(name, label, options, seed, ways=("a class", "10", "1")):
    data, rng = load(name, options, seed), np.random.default_rng(seed)
    data = data.alone(label) if label in data.concepts else data
    codes = data.labels[label].astype("category").cat.codes.to_numpy()
    turns = rng.permutation(codes.max() + 1)[codes]
    order = np.lexsort([rng.random(len(turns)), turns])
    # Serket's classes have too few rows to spare any, so all of them come again.
    is_late = (np.arange(len(order)) % 5 == 4) & (len(order) > 100)
    order, late = order[~is_late], rng.permutation(order[is_late] if is_late.any() else order)
    early, rest = order[turns[order] < 2], order[turns[order] >= 2]
    concepts = {c: Concept("auto", x.modalities) for c, x in data.concepts.items()}
    levels = {c: c for c in concepts} | ({} if label in concepts else {label: None})

    def some(rows):
        return {modality: x[rows] for modality, x in data.X.items()}

    def fitted(X):
        return RSBMMLDA(concepts, likelihoods=data.likelihoods(), random_state=seed).fit(X)

    first, refit = fitted(some(early)), fitted(data.X)
    calls = {
        "a class": [rest[turns[rest] == turn] for turn in np.unique(turns[rest])],
        "10": np.array_split(rest, len(rest) // 10),
        "1": rest[:, None],
    }
    for way in ways:
        fit = copy.copy(first)
        for rows in calls[way]:
            fit.partial_fit(some(rows))
        later = copy.copy(fit)
        for rows in np.array_split(late, len(late) // 10):
            later.partial_fit(some(rows))
        for level, concept in levels.items():
            sizes = [x.transform(some([0]), concept).shape[1] for x in (fit, later)]
            numbers = [x.predict(some(early), concept) for x in (first, fit)]
            yield {
                "level": level,
                "rows a call": way,
                "accuracy": matched_accuracy(data.labels[level], fit.predict(data.X, concept)),
                "refitted": matched_accuracy(data.labels[level], refit.predict(data.X, concept)),
                "categories": sizes[0],
                "keep their number": np.mean(numbers[0] == numbers[1]),
                "added later": sizes[1] - sizes[0],
            }


def words(options):
    """shares of the house's objects, whose names are each taught in three scenes"""
    rows = []
    for seed in range(options.seeds):
        house = make_smart_house(inputs=4, random_state=seed)
        objects = house.labels["object"]
        names = pd.get_dummies(objects).astype(int).rename(columns=str)
        X, new = house.X | {"object_word": names}, list(names.columns[::5])
        firsts = {
            "new columns": X | {"object_word": names.drop(columns=new)},
            "reserved columns": X | {"object_word": names.assign(**dict.fromkeys(new, 0))},
            "a new modality": {m: x for m, x in X.items() if m != "object_word"},
        }
        for way, first in firsts.items():
            fit = DeepMMLDA(house.concepts, house.n_topics, random_state=seed).partial_fit(first)
            taught = list(names.columns) if way == "a new modality" else new
            for name in taught:
                for row in np.flatnonzero(objects == name)[:3]:
                    lesson = {m: x.iloc[[row]] for m, x in X.items()}
                    fit.partial_fit(lesson | {"object_word": names.iloc[[row]][[name]]})
            seen = {"image": X["image"]}
            usual = pd.Series(fit.predict(seen, "object")).groupby(objects.astype(str)).agg(mode)
            said = fit.predict_modality(seen, "object_word").argmax(1)
            said = pd.Series(np.array(fit.schema_.columns["object_word"])[said])
            said = said.groupby(objects.astype(str)).agg(mode)
            for name in names.columns:
                selected = fit.predict({"object_word": pd.DataFrame({name: [1]})}, "object")[0]
                age = "taught" if name in taught else "old"
                rows.append((way, age, selected == usual[name], said[name] == name))
    table = pd.DataFrame(rows, columns=["way", "words", "selects its category", "is said"])
    return table.groupby(["way", "words"], sort=False).mean()


def mode(values):
    return values.mode()[0]


def loop(options):
    """milliseconds for one row of the 9-input house: partial_fit early and later, and its gains"""
    house, rows = make_smart_house(1546), []
    automatic = {c: Concept("auto", x.modalities) for c, x in house.concepts.items()}
    for fit in DeepMMLDA(house.concepts, house.n_topics), RSBMMLDA(automatic):
        fit.set_params(random_state=0).fit({m: x[:446] for m, x in house.X.items()})
        row = {"model": type(fit).__name__}
        for when, first, end in ("early", 446, 496), ("later", 1496, 1546):
            if first > fit.n_rows_:
                fit.partial_fit({m: x[fit.n_rows_ : first] for m, x in house.X.items()})
            scenes = [{m: x[n : n + 1] for m, x in house.X.items()} for n in range(first, end)]
            row[when] = 1000 * np.median([timed(fit.partial_fit, x)[1] for x in scenes])
        glances = [{"image": scene["image"]} for scene in scenes]
        row["information_gain"] = 1000 * np.median(
            [timed(fit.information_gain, x)[1] for x in glances]
        )
        rows.append(row)
    table = pd.DataFrame(rows).set_index("model")
    if options.release:
        seconds = in_version(options.release, task="fit_house")
        table["the release's fit / 20"] = 1000 * seconds / 20
    return table


if __name__ == "__main__":
    run(arriving, words, loop)
