# %% [markdown]
# # Cross-modal retrieval with DGCCA
#
# Given the top half of a digit, find bottom halves that go with it.

# %%
import matplotlib.pyplot as plt
import numpy as np

from pyro_mmlda import DGCCA, GCCA, MultimodalData, mean_average_precision
from pyro_mmlda.datasets import load_digits

digits = load_digits()
data = MultimodalData(digits.X)
train, test, labels = data[:1400], data[1400:], digits.labels["digit"][1400:]

# %%
for estimator in GCCA(10), DGCCA(10, random_state=0):
    index = estimator.fit(train).index(test.select(["bottom"]))
    ids, scores = index.search(test.select(["top"]), k=len(index))
    precision = mean_average_precision(ids, labels, labels)
    print(
        f"{type(estimator).__name__}: correlation {estimator.score(test):.2f}, mAP {precision:.2f}"
    )

# %% [markdown]
# Each column is one query, joined to its three best matches.

# %%
_, axes = plt.subplots(3, 10, figsize=(8, 2.6), layout="constrained")
for (rank, query), ax in np.ndenumerate(axes):
    halves = test.matrices["top"][query], test.matrices["bottom"][ids[query, rank]]
    ax.imshow(np.concatenate(halves).reshape(8, 8), cmap="gray_r")
    ax.axhline(3.5, color="tab:red", linewidth=0.8)
    ax.axis("off")
plt.savefig("dgcca_retrieval.png", dpi=80)
