# %% [markdown]
# # Your own files, and raw sensors
#
# We make what a lab might have: a spreadsheet of word counts, and a folder of force recordings of
# different lengths. Three materials are pressed, 20 times each.

# %%
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_mmlda import BagOfFeatures, DeepMMLDA, plots, read_matrix, write_report

rng = np.random.default_rng(0)
lab = Path("lab")
lab.mkdir(exist_ok=True)
materials = np.repeat(["sponge", "rubber", "wood"], 20)
stiffness = {"sponge": 0.5, "rubber": 1.5, "wood": 4.0}
trials = [f"trial_{number:02}" for number in range(60)]
for trial, material in zip(trials, materials, strict=True):
    depth = rng.uniform(0, 1, rng.integers(30, 90))
    force = stiffness[material] * depth + rng.normal(0, 0.4, len(depth))
    np.savetxt(lab / f"{trial}.txt", np.column_stack([depth, force]))
chances = {
    "sponge": [0.6, 0.2, 0.1, 0.1],
    "rubber": [0.2, 0.5, 0.2, 0.1],
    "wood": [0, 0.1, 0.8, 0.1],
}
said = rng.multinomial(4, [chances[material] for material in materials])
pd.DataFrame(said, trials, ["soft", "springy", "hard", "cold"]).to_csv(lab / "words.csv", sep=";")

# %% [markdown]
# `read_matrix` works out the separator, the header and the row names. `BagOfFeatures` turns each
# recording into counts of its nearest codes.

# %%
words = read_matrix(lab / "words.csv")
recordings = [read_matrix(lab / f"{trial}.txt") for trial in words.index]
bag = BagOfFeatures(n_codes=20, standardize=True, random_state=0)
X = {"touch": bag.fit_transform(recordings), "words": words}

# %% [markdown]
# An integer in place of the concepts means one concept over all modalities. The plot shows the
# words that set each category apart.

# %%
mlda = DeepMMLDA(3, random_state=0).fit(X)
print(pd.crosstab(materials, mlda.predict(X), rownames=["material"], colnames=["category"]))
plots.plot_top_features(mlda, "words").figure.savefig("your_own_files.png", dpi=80)
write_report(mlda, X, "report.html")
