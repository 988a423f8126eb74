# %% [markdown]
# # Letting the model count
#
# `RSBMMLDA` starts from one topic and adds more while the evidence rises. With "auto" it also
# counts a concept's categories. This house has 17 activities, 17 motions and 5 rooms.

# %%
from pyro_mmlda import RSBMMLDA, Concept, plots
from pyro_mmlda.datasets import make_smart_house

house = make_smart_house()
concepts = house.concepts | {
    "motion": Concept("auto", ["angles", "motion_word"]),
    "place": Concept("auto", ["position", "place_word"]),
}
rsb = RSBMMLDA(concepts, random_state=0).fit(house.X)
print(rsb.n_topics_, rsb.n_categories_)

# %% [markdown]
# Every decision is in the history, with the nats of evidence behind it.

# %%
decisions = rsb.history_.query("level == 'topics'")
print(decisions[["decision", "size", "evidence"]].tail(7).round(1))
plots.plot_growth(rsb).figure.savefig("growing_topics.png", dpi=80)
