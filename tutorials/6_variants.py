# %% [markdown]
# # Writing a variant in Pyro
#
# A variant is a model in which you have replaced one piece with your own Pyro code. Fitting,
# saving, NUTS and the export to ArviZ all keep working.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pyro.distributions as dist
import sklearn.datasets
import torch
from torch import nn

from pyro_mmlda import DeepMMLDA, Likelihood, load, matched_accuracy

# %% [markdown]
# ## A likelihood
#
# Counts of RNA vary far more than a multinomial allows. `setup` creates parameters from `start`,
# which describes the clusters that the fit begins with. `forward` gives the distribution of a row,
# and may return any Pyro distribution.


# %%
class NegativeBinomial(Likelihood):
    def setup(self, start):
        self.log_means = nn.Parameter((start.means + 0.1).log())
        self.log_dispersion = nn.Parameter(torch.zeros(start.means.shape[1]))

    def forward(self, proportions, totals):
        logits = (proportions @ self.log_means.exp()).log() - self.log_dispersion
        return dist.NegativeBinomial(self.log_dispersion.exp(), logits=logits).to_event(1)


rng = np.random.default_rng(0)
cell_types = rng.integers(4, size=400)
rna = rng.poisson(rng.gamma(2, rng.gamma(1, 3, (4, 40))[cell_types] / 2))
cells = DeepMMLDA(4, likelihoods={"x": NegativeBinomial()}, random_state=0).fit(rna)
print("accuracy:", matched_accuracy(cell_types, cells.predict(rna)))

# A file holds no code, so a variant is loaded into an estimator that has the same parts.
cells.save("cells.safetensors")
cells = load("cells.safetensors", into=DeepMMLDA(4, likelihoods={"x": NegativeBinomial()}))

# %% [markdown]
# ## A partly labelled concept
#
# The usual way to teach labels is `fit(X, labels=...)`. This variant makes them a term of the model
# instead: they are one more modality, which most rows lack. Each category is tied to the commonest
# label in its first cluster, and the weight says how many tokens a label is worth.


# %%
class Label(Likelihood):
    kind = "tokens"

    def setup(self, start):
        self.register_buffer("label_of", torch.eye(start.means.shape[1])[start.means.argmax(1)])

    def forward(self, proportions, totals):
        probs = proportions @ self.label_of + 1e-4
        return dist.Multinomial(probs=probs, validate_args=False)


digits = sklearn.datasets.load_digits()
known = np.arange(len(digits.target)) % 10 == 0
X = {"ink": digits.data, "label": np.eye(10)[digits.target] * known[:, None]}
partly = DeepMMLDA(25, likelihoods={"label": Label()}, weights={"label": 3}, random_state=0).fit(X)
guesses = partly.predict_modality(X, "label").argmax(1)
print("unlabelled digits named right:", (guesses == digits.target)[~known].mean().round(2))

# %% [markdown]
# ## An encoder
#
# Any module will do. It gets rows in the shape in which you pass them.

# %%
images = {"image": digits.images[:, None]}
cnn = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
seeing = DeepMMLDA(10, encoders={"image": cnn}, random_state=0).fit(images)
print("accuracy:", round(matched_accuracy(digits.target, seeing.predict(images)), 2))

_, axes = plt.subplots(1, 10, figsize=(8, 1), layout="constrained")
for ax, component in zip(axes, seeing.components_["image"], strict=True):
    ax.imshow(component.reshape(8, 8), cmap="gray_r")
    ax.axis("off")
plt.savefig("variants.png", dpi=80)
