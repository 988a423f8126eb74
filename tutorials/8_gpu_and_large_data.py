# %% [markdown]
# # A GPU, and large data
#
# `device="auto"`, the default, uses a GPU if there is one and the work is large enough to repay it.
# Pass `device="cuda"` to use it for small data too. The same script also runs on several
# processes: `torchrun --nproc-per-node 2 your_script.py`.

# %%
import tempfile
from pathlib import Path

import numpy as np
from scipy import sparse

from pyro_mmlda import DeepMMLDA, matched_accuracy, open_mapped, plots, save_mapped

rng = np.random.default_rng(0)
n_rows, width, length = 60_000, 10_000, 30
sources = rng.integers(10, size=n_rows)
ranks = (width ** rng.random((n_rows, length))).astype(int) - 1
words = np.array([rng.permutation(width) for _ in range(10)])[sources[:, None], ranks]
counts = sparse.csr_array((np.ones(words.size), (np.repeat(range(n_rows), length), words.ravel())))

# %% [markdown]
# A mapped matrix stays on disk, and the start uses a sample of it. If the fit is killed, the same
# call resumes from its checkpoint.

# %%
with tempfile.TemporaryDirectory() as scratch:
    save_mapped(Path(scratch, "counts"), counts[:50_000])
    lda = DeepMMLDA(10, random_state=0)
    lda.fit(open_mapped(Path(scratch, "counts")), checkpoint=Path(scratch, "checkpoint"))
print("fitted on", lda.device_)

# %% [markdown]
# More rows can come later, without the earlier ones. They update the model from running sums and
# take no training steps, so the curve shows only the first fit.

# %%
lda.partial_fit(counts[50_000:])
print("accuracy:", round(matched_accuracy(sources, lda.predict(counts)), 3))
plots.plot_training(lda).figure.savefig("gpu_and_large_data.png", dpi=80)
