# %% [markdown]
# # A first fit
#
# A robot watches people use objects. For each scene it has an image, joint angles and a few words,
# all as histograms. We learn object and motion categories, and the activities that join them.

# %%
import matplotlib.pyplot as plt

from pyro_mmlda import Concept, DeepMMLDA, load, matched_accuracy, plots
from pyro_mmlda.datasets import make_smart_house

house = make_smart_house(inputs=4)
print({name: counts.shape for name, counts in house.X.items()})

# %% [markdown]
# A concept is a number of categories and the modalities that express them. Labels play no part.

# %%
concepts = {
    "object": Concept(25, ["image", "object_word"]),
    "motion": Concept(17, ["angles", "motion_word"]),
}
mmlda = DeepMMLDA(concepts, n_topics=17, random_state=0).fit(house.X)
for name in concepts:
    print(name, round(matched_accuracy(house.labels[name], mmlda.predict(house.X, name)), 2))
print(mmlda.summary(n_top=2).head(6))

# %% [markdown]
# Each topic is an activity. It links one motion to the one or two objects that go with it.

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
plots.plot_topic_space(mmlda, house.X, house.labels["topic"], ax=left)
plots.plot_links(mmlda, "object", ax=right)
figure.savefig("first_fit.png", dpi=80)

# %%
mmlda.save("house.safetensors")
print(load("house.safetensors").predict(house.X)[:10])
