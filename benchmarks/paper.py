"""The experiment of Aoki, Minamisaka and Nagai: tables 1-5 and figures 3-5.

Their 446 scenes are not public, so it runs on the simulated smart house and, with --data, on
serket_object_motion. The figures go to the folder paper/.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

from benchmarks.common import load, run, timed
from benchmarks.speed import warm_up
from pyro_mmlda import RSBMMLDA, DeepMMLDA, GibbsMMLDA, Sampling, plots

CONDITIONS = {"house4": "4 inputs", "house9": "9 inputs", "serket_object_motion": "robot"}


def _estimators(data, seed):
    return {
        "Gibbs": GibbsMMLDA(
            data.concepts, data.n_topics, sampling=Sampling(2, 100, 100), random_state=seed
        ),
        "Deep": DeepMMLDA(data.concepts, data.n_topics, random_state=seed),
        "RSB": RSBMMLDA(data.concepts, random_state=seed),
    }


def _log_likelihoods(fit, concepts):
    """Per row and concept, over the last five records."""
    last = fit.history_.filter(like="log_likelihood/").dropna().tail(5).mean()
    return {c: sum(last[f"log_likelihood/x_{m}"] for m in concepts[c].modalities) for c in concepts}


def _draw(name, data, fits):
    Path("paper").mkdir(exist_ok=True)
    figure, axes = plt.subplots(2, 3, figsize=(16, 8), layout="constrained")
    for (method, fit), above, below in zip(fits.items(), *axes, strict=True):
        plots.plot_training(fit, ax=above).set_title(method)
        plots.plot_topic_space(fit, data.X, data.labels["motion"], ax=below)
    figure.savefig(f"paper/{name}.png", dpi=70)


def experiment(options):
    """means over seeds, with default settings but for the length of the Gibbs chains"""
    rows = []
    for name in list(CONDITIONS)[: 3 if options.data else 2]:
        for seed in range(options.seeds):
            data = load(name, options, seed)
            fits = _estimators(data, seed)
            for method, fit in fits.items():
                measures = {
                    "fit": {"seconds": timed(fit.fit, data.X)[1], "topics": fit.n_topics_},
                    "log-likelihood": _log_likelihoods(fit, data.concepts),
                    "accuracy": data.accuracies(fit),
                }
                for measure, values in measures.items():
                    rows += [(CONDITIONS[name], measure, of, method, x) for of, x in values.items()]
            if seed == 0:
                _draw(name, data, fits)
    table = pd.DataFrame(rows, columns=["condition", "measure", "of", "method", "value"])
    return table.pivot_table("value", ["condition", "measure", "of"], "method", sort=False)


if __name__ == "__main__":
    warm_up()
    run(experiment)
