"""Every test and benchmark of the GPU, each beside this machine's CPU.

Without --data it leaves out the real sets.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.common import load, run, timed
from benchmarks.scale import write_corpus
from pyro_mmlda import DGCCA, RSBMMLDA, DeepMMLDA, Training, open_mapped

DEVICES = "cuda", "cpu"


def _seconds(estimator, X, devices=(*DEVICES, "auto")):
    estimator.set_params(random_state=0)
    return {device: timed(estimator.set_params(device=device).fit, X)[1] for device in devices}


def tests(options):
    """the exit status of pytest -m gpu"""
    status = subprocess.call([sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests"])
    return pd.Series({"status": status})


def default_fits(options):
    """seconds; "auto" should match the quicker device, and 100 topics should take 0.8"""
    house = load("house9", options)
    cases = {"a first fit, which loads CUDA": (DeepMMLDA(house.concepts), house.X)}
    cases |= {kind.__name__: (kind(house.concepts), house.X) for kind in (DeepMMLDA, RSBMMLDA)}
    if options.data:
        words, digits = load("newsgroups20", options).X, load("uci_mfeat", options).X
        cases |= {f"newsgroups20, {size}": (DeepMMLDA(size), words) for size in (20, 100)}
        cases["DGCCA"] = DGCCA(10), {name: digits[name] for name in ("fou", "fac", "kar")}
    return pd.DataFrame({name: _seconds(*case) for name, case in cases.items()}).T


def long_runs(options):
    """seconds for the paper's 2,500 epochs on 9 inputs, which should take 3"""
    house, training = load("house9", options), Training(2500, early_stopping=False)
    return pd.DataFrame(
        {
            kind.__name__: _seconds(kind(house.concepts, training=training), house.X, DEVICES)
            for kind in (DeepMMLDA, RSBMMLDA)
        }
    ).T


def million_rows(options):
    """seconds with 50,000 features and 100 topics; an epoch should take 0.1, and a fit a tenth"""
    found, clock = {}, []
    training = Training(callbacks=[lambda _: clock.append(time.perf_counter())])
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(folder := Path(scratch, "corpus"), 1_000_000)
        for device in DEVICES:
            clock.clear()
            fit = _seconds(DeepMMLDA(100, training=training), open_mapped(folder), [device])
            found[device] = {"fit": fit[device], "epoch": np.median(np.diff(clock))}
    return pd.DataFrame(found)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("There is no GPU, so nothing was measured.")
    print(torch.cuda.get_device_name(), "and", torch.get_num_threads(), "threads")
    run(tests, default_fits, long_runs, million_rows)
