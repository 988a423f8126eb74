"""The targets of the readers, the command line and the report.

python -m benchmarks.files --data DIR
"""

import argparse
import contextlib
import io
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.manifold import TSNE

from benchmarks.common import timed
from pyro_mmlda import Concept, DeepMMLDA, matched_accuracy, read_matrix, write_report
from pyro_mmlda.cli.main import main as command_line
from pyro_mmlda.data.matrices import dense

ROBOT = {"object": Concept(10, ["vision", "audio", "tactile"]), "motion": Concept(10, ["motion"])}


def robot_from_text(data: Path, scratch: Path) -> None:
    folder = data / "serket_object_motion"
    labels = pd.read_csv(folder / "labels.csv")
    X, arguments = {}, ["fit", "--out", str(scratch / "results")]
    for concept, parts in ROBOT.items():
        arguments += ["--concept", concept, str(parts.n_categories)]
        for name in parts.modalities:
            X[name] = dense(read_matrix(folder / f"{name}.npz"))
            np.savetxt(scratch / f"{name}.txt", X[name], "%d", "\t", "\r\n")
            arguments.append(str(scratch / f"{name}.txt"))
    with contextlib.redirect_stdout(io.StringIO()):
        command_line(arguments)
    assignments = pd.read_csv(scratch / "results" / "assignments.csv")
    fits = [DeepMMLDA(ROBOT, random_state=seed).fit(X) for seed in range(10)]
    print("Accuracy on the robot data (target: the command equals the library)")
    for concept in ROBOT:
        command = matched_accuracy(labels[concept], assignments[concept])
        library = [matched_accuracy(labels[concept], fit.predict(X, concept)) for fit in fits]
        print(
            f"  {concept}: command {command:.2f}, library {library[0]:.2f} with the same seed "
            f"and {np.mean(library):.2f} over ten"
        )


def reading_speed(scratch: Path) -> None:
    rng, path = np.random.default_rng(0), scratch / "large.txt"
    counts = pd.DataFrame(rng.poisson(2.0, (20_000, 500))).add_prefix("word")
    tables = {
        "counts, tabs": (counts, "\t", False),
        "counts, spaces": (counts, " ", False),
        "counts, commas, with names": (counts.add_prefix("scene", axis=0), ",", True),
        "real values, commas": (pd.DataFrame(rng.normal(size=(20_000, 100))), ",", False),
    }
    print("Reading 20,000 rows of text (target: at most 1.5 times pandas.read_csv)")
    for name, (table, separator, has_names) in tables.items():
        table.to_csv(path, sep=separator, header=has_names, index=has_names)
        first = 0 if has_names else None
        peer = partial(pd.read_csv, path, sep=separator, header=first, index_col=first)
        np.testing.assert_allclose(read_matrix(path), table)
        rounds = [(timed(read_matrix, path)[1], timed(peer)[1]) for _ in range(7)]
        ours, theirs = np.min(rounds, axis=0)
        print(f"  {name}: {ours:.3f} s against {theirs:.3f} s, {ours / theirs:.2f} times")


def report_speed(data: Path, scratch: Path) -> None:
    words = read_matrix(data / "newsgroups20" / "words.npz")
    lda = DeepMMLDA(20, random_state=0).fit(words)
    report = timed(write_report, lda, words, scratch / "report.html")[1]
    # A quarter of the usual iterations is enough to show the order, and keeps this run short.
    tsne = TSNE(init="random", max_iter=250, random_state=0)
    everything = timed(tsne.fit_transform, lda.transform(words))[1]
    print("A report on newsgroups20 (target: less time than t-SNE on all rows)")
    print(f"  {report:.1f} s against {everything:.1f} s for t-SNE's first 250 of 1,000 iterations")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as scratch:
        robot_from_text(data, Path(scratch))
        reading_speed(Path(scratch))
        report_speed(data, Path(scratch))


if __name__ == "__main__":
    main()
