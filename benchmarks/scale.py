"""Time and memory as the rows grow and over processes."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.common import run, timed
from pyro_mmlda import DeepMMLDA, Training, open_mapped, save_mapped

WIDTH, TOKENS, TOPICS = 50_000, 100, 20


def write_corpus(folder, n_rows):
    """Each row takes its tokens from one topic's own ranking of the features, by Zipf's law."""
    rng = np.random.default_rng(0)
    rankings = np.array([rng.permutation(WIDTH) for _ in range(TOPICS)], np.int32)
    blocks = []
    for _ in range(n_rows // 10_000):
        ranks = (WIDTH ** rng.random((10_000, TOKENS))).astype(int) - 1
        columns = rankings[rng.integers(TOPICS, size=(10_000, 1)), ranks].ravel()
        rows = np.repeat(np.arange(10_000, dtype=np.int32), TOKENS)
        blocks.append(
            sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), (10_000, WIDTH))
        )
    save_mapped(folder, sparse.vstack(blocks, "csr"))


def anonymous_megabytes():
    """Resident memory apart from mapped files. Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1000 for line in lines if line.startswith("RssAnon"))


def measure(folder):
    """Three epochs from disk, in a process of its own."""
    clock, memory = [], [anonymous_megabytes()]

    def watch():
        while True:
            memory.append(anonymous_megabytes())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    training = Training(
        3, early_stopping=False, callbacks=[lambda _: clock.append(time.perf_counter())]
    )
    _, seconds = timed(
        DeepMMLDA(TOPICS, training=training, device="cpu", random_state=0).fit, open_mapped(folder)
    )
    if os.environ.get("RANK", "0") == "0":
        found = {"epoch, s": np.diff(clock).min(), "fit, s": seconds, "peak, MB": max(memory)}
        print(json.dumps(found | {"of which the fit's": max(memory) - memory[0]}))


def _in_new_process(folder, launcher=(), **environment):
    command = [
        sys.executable,
        *launcher,
        "-m",
        "benchmarks.scale",
        "--measure",
        str(folder),
    ]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def rows(options):
    """50,000 features, 100 tokens a row and 20 topics, from mapped files"""
    with tempfile.TemporaryDirectory() as scratch:
        found = {}
        for n_rows in 10_000, 100_000, 200_000, 1_000_000, 2_000_000:
            write_corpus(Path(scratch, str(n_rows)), n_rows)
            found[n_rows] = _in_new_process(Path(scratch, str(n_rows)))
    return pd.DataFrame(found).T


def processes(options):
    """600,000 such rows, so that both stream them, in single-threaded processes"""
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(folder := Path(scratch, "corpus"), 600_000)
        torchrun = "-m", "torch.distributed.run", "--master-addr=127.0.0.1"
        found = {
            n: _in_new_process(folder, (*torchrun, f"--nproc-per-node={n}"), OMP_NUM_THREADS="1")
            for n in (1, 2)
        }
    table = pd.DataFrame(found).T
    return table.assign(speedup=table["epoch, s"].iloc[0] / table["epoch, s"])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        run(rows, processes)
