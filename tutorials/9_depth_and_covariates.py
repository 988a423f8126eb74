# %% [markdown]
# # Deeper models, and covariates
#
# ## Concepts above concepts
#
# A concept may explain other concepts, its children, as well as modalities. Here an action brings
# together an object, a motion and a place, and is also named in speech.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import softmax

from pyro_mmlda import Concept, Covariates, DeepMMLDA, matched_accuracy, plots
from pyro_mmlda.datasets import make_tree

tree = make_tree(400, sizes=[6, 4])
X = {"speech": tree.X["m"], "image": tree.X["m0"], "angles": tree.X["m1"], "map": tree.X["m2"]}
concepts = {
    "object": Concept(4, ["image"]),
    "motion": Concept(4, ["angles"]),
    "place": Concept(4, ["map"]),
    "action": Concept(6, ["speech"], children=["object", "motion", "place"]),
}
robot = DeepMMLDA(concepts, random_state=0).fit(X)

# %% [markdown]
# Every level answers from whatever is observed, so evidence travels both up and down.

# %%
actions = robot.predict({name: X[name] for name in ("image", "angles", "map")}, "action")
objects = robot.predict({"speech": X["speech"]}, "object")
print("actions, from the sensors:", round(matched_accuracy(tree.labels["c"], actions), 2))
print("objects, from speech:", round(matched_accuracy(tree.labels["c0"], objects), 2))

# %% [markdown]
# ## A covariate of prevalence
#
# A covariate is something that you know of a row and do not want to model. One of prevalence
# changes how common each topic is. In these documents, each year adds 0.2 to one topic's logit and
# takes 0.2 from another's.

# %%
rng = np.random.default_rng(0)
topics, year = rng.dirichlet(np.full(100, 0.1), 3), rng.uniform(2005, 2025, 1000)
logits = rng.normal((year[:, None] - 2015) * [0.2, 0, -0.2])
documents = {"words": rng.multinomial(60, softmax(logits, 1) @ topics), "year": year}
trend = DeepMMLDA(3, covariates=Covariates(prevalence=["year"]), random_state=0).fit(documents)
print("effect of a year on each topic:", trend.effects_["year"].round(2))

# A row with no words gets the proportions that its covariates alone suggest.
years = np.arange(2005, 2026)
shares = trend.transform({"words": np.zeros((len(years), 100)), "year": years})

# %% [markdown]
# ## A covariate of content
#
# One of content changes a modality's features, whichever category the row is in. These cells are of
# four types, but differ more by donor, so a model without the covariate finds the donors.

# %%
types, donors = rng.integers(4, size=450), rng.integers(3, size=450)
logits = rng.normal(0, 0.7, (4, 120))[types] + rng.normal(0, 1.4, (3, 120))[donors]
rna = rng.multinomial(150, softmax(logits, 1))
cells = {"rna": rna, "donor": np.array(["Ada", "Ben", "Cy"])[donors]}
plain = DeepMMLDA(4, random_state=0).fit(rna)
corrected = DeepMMLDA(4, covariates=Covariates(content={"rna": ["donor"]}), random_state=0)
corrected.fit(cells)
print("types, without the donor:", round(matched_accuracy(types, plain.predict(rna)), 2))
print("types, with the donor:", round(matched_accuracy(types, corrected.predict(cells)), 2))
effects = corrected.effects_["donor", "rna"]
print(pd.DataFrame(effects[:, :5], corrected.covariate_columns_["donor"]).round(1))

# %%
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
plots.plot_links(robot, "object", ax=left).set_title("Each action's objects")
middle.plot(years, shares, label=[f"topic {number}" for number in range(3)])
middle.set(title="Topics by year", xlabel="year", ylabel="proportion", xticks=years[::5])
middle.legend()
plots.plot_confusion(types, corrected.predict(cells), ax=right).set_title("Cell types, corrected")
figure.savefig("depth_and_covariates.png", dpi=80)
