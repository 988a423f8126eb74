"""One timed fit or score, with whichever version of the package is on the path.

`benchmarks.gibbs.in_version` sends it the job, and reads the answer, as pickles.
"""

import pickle
import sys
import time
import warnings

import numpy as np

from pyro_mmlda import Concept, DeepMMLDA, GibbsMMLDA, Sampling
from pyro_mmlda.datasets import make_smart_house


def score_by_svi(X, size, scored):
    concepts = size if len(X) == 1 else {name: Concept(size, [name]) for name in X}
    fit = DeepMMLDA(concepts, random_state=0).fit(X)
    fit.score(X)
    begun = time.perf_counter()
    fit.score(scored)
    return time.perf_counter() - begun


def fit_house():
    house, times = make_smart_house(), []
    for seed in range(4):
        begun = time.perf_counter()
        DeepMMLDA(house.concepts, house.n_topics, random_state=seed).fit(house.X)
        times.append(time.perf_counter() - begun)
    return np.median(times[1:])


def measure(X, n_topics, lengths, seed=0, scored=None):
    # A first fit loads the compiled kernels.
    small = np.random.default_rng(0).poisson(20, (30, 10))
    GibbsMMLDA(2, sampling=Sampling(1, 30, 4)).fit(small).score(small)
    begun = time.process_time()
    fit = GibbsMMLDA(n_topics, sampling=Sampling(*lengths), random_state=seed).fit(X)
    found = {"fit": time.process_time() - begun, "phi": fit.draws_.latents["phi_x"].numpy()}
    if scored is not None:
        begun = time.process_time()
        fit.score(scored)
        found["score"] = time.process_time() - begun
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    job = pickle.load(sys.stdin.buffer)
    pickle.dump(globals()[job.pop("task", "measure")](**job), sys.stdout.buffer)
