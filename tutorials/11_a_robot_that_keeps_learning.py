# %% [markdown]
# # A robot that keeps learning
#
# A robot looks at, shakes and squeezes things. It knows three kinds at first, and has been told the
# name of two of each. Then it meets a fourth kind, is taught a word, and learns to choose a sense.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from pyro_mmlda import RSBMMLDA, Concept

rng = np.random.default_rng(0)
names = np.array(["cup", "ball", "rattle", "sponge"])
# Balls and rattles look alike, and only the rattle makes a sound. Touch says little.
looks = rng.dirichlet([0.2] * 40, 3)[[0, 1, 1, 2]]
sounds = rng.dirichlet([0.2] * 20, 2)[[0, 0, 1, 0]]
feels = rng.dirichlet([3] * 10, 4)


def observe(kinds):
    senses = {"look": (60, looks), "shake": (40, sounds), "squeeze": (6, feels)}
    return {name: rng.multinomial(n, features[kinds]) for name, (n, features) in senses.items()}


# %% [markdown]
# ## Labels
#
# Only six of the first 90 things have a label. The words are declared now, and heard later.

# %%
kinds = np.arange(90) % 3
robot = RSBMMLDA({"thing": Concept("auto", ["look", "shake", "squeeze", "word"])}, random_state=0)
robot.partial_fit(observe(kinds), labels=[*names[kinds[:6]], *[None] * 84])
print(robot.n_categories_, robot.predict_label(observe([0, 1, 2])))

# %% [markdown]
# ## Novelty, and a new category
#
# From the 21st thing on, every other one is a sponge. The first ones are unlike anything known, so
# they get a category of their own, and later sponges are no longer a surprise.

# %%
stream = rng.integers(3, size=70)
stream[20::2] = 3
surprises, sizes = [], []
for kind in stream:
    row = observe([kind])
    surprises.append(robot.novelty(row)[0])
    sizes.append(robot.partial_fit(row).n_categories_["thing"])
robot.partial_fit(observe([3]), labels=["sponge"])
print(robot.n_categories_, robot.predict_label(observe([0, 1, 2, 3])))

# %% [markdown]
# ## New words
#
# Each word is said three times, beside a thing. A frame's columns name the words.

# %%
for kind, word in [(0, "drink"), (3, "soft")] * 3:
    robot.partial_fit(observe([kind]) | {"word": pd.DataFrame({word: [1]})})
print(robot.predict_label({"word": pd.DataFrame({"drink": [1, 0], "soft": [0, 1]})}))
print(robot.predict_modality(observe([0, 3]), "word").round(2))

# %% [markdown]
# ## Choosing a sense, and imagining one
#
# After a look, little is left to learn of a cup. A ball may be a rattle, which a shake tells best.
# `sample` draws what the other senses might give.

# %%
glances = {"look": observe([0, 1])["look"]}
gains = robot.information_gain(glances).set_axis(["a cup", "a ball"])[["shake", "squeeze"]]
print(gains.round(2))
print(robot.sample(given=glances, random_state=0)["squeeze"])

# %%
figure, panels = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
for chosen, label in (stream < 3, "a known kind"), (stream == 3, "a sponge"):
    panels[0].plot(np.flatnonzero(chosen), np.array(surprises)[chosen], "o", label=label)
panels[0].set(title="Novelty of each thing", xlabel="things met")
panels[0].legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, frameon=False)
panels[1].step(range(len(sizes)), sizes, where="post")
panels[1].set(title="Categories", xlabel="things met", yticks=range(max(sizes) + 2))
gains.plot.bar(ax=panels[2], rot=0, title="What to do after a look at", ylabel="nats gained")
figure.savefig("a_robot_that_keeps_learning.png", dpi=80)
