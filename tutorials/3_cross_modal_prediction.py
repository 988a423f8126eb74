# %% [markdown]
# # Predicting one modality from others
#
# After fitting, any modality may be absent. The robot can name what it sees, and guess the object
# from the motion, the room and the person alone.

# %%
import matplotlib.pyplot as plt
import pandas as pd
from sklearn.model_selection import train_test_split

from pyro_mmlda import DeepMMLDA, MultimodalData, ground_words
from pyro_mmlda.datasets import make_smart_house

house = make_smart_house(600)
train, test = train_test_split(MultimodalData(house.X), test_size=150, random_state=0)
mmlda = DeepMMLDA(house.concepts, house.n_topics, random_state=0).fit(train)

# %%
evidence = {
    "position": ["position"],
    "angles": ["angles"],
    "image": ["image"],
    "all sensors": ["image", "angles", "position", "gender", "age"],
}
vocabulary, truth = house.X["object_word"].columns, house.labels.loc[test.index, "object"]
right = {}
for name, modalities in evidence.items():
    probabilities = mmlda.predict_modality(test.select(modalities), "object_word")
    right[name] = (vocabulary[probabilities.argmax(1)] == truth.to_numpy()).mean()
print(pd.Series(right).round(2))

_, ax = plt.subplots(figsize=(6, 2.4), layout="constrained")
pd.Series(right).plot.barh(ax=ax, xlim=(0, 1), xlabel="held-out scenes whose object is named right")
ax.figure.savefig("cross_modal_prediction.png", dpi=80)

# %% [markdown]
# Which concept is a word about? Mutual information with each concept's categories tells.

# %%
print(ground_words(mmlda, train, "place_word").round(2))
