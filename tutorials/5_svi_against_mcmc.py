# %% [markdown]
# # SVI against MCMC, in ArviZ
#
# `DeepMMLDA` is fitted by variational inference (SVI), which is quick but approximate. `GibbsMMLDA`
# samples its posterior exactly. We fit both to the same rows, and check each one.

# %%
import arviz as az
import matplotlib.pyplot as plt

from pyro_mmlda import DeepMMLDA, GibbsMMLDA, MultimodalData, Sampling, compare
from pyro_mmlda.datasets import make_planted

planted = make_planted(240, n_topics=4, n_categories=4, n_tokens=15, n_features=20)
data = MultimodalData(planted.X)
train, held_out = data[:160], data[160:]
deep = DeepMMLDA(planted.concepts, 4, random_state=0).fit(train)
sampling = Sampling(chains=4, warmup=200, draws=100, thinning=10)
gibbs = GibbsMMLDA(planted.concepts, 4, sampling=sampling, random_state=0).fit(train)

# %% [markdown]
# R-hat is near 1 when the chains agree. The export numbers the topics alike in every chain, so they
# can be compared. We check `psiphi_m0`, which is each topic's distribution over the features of
# `m0`, because the data settles it even where it leaves the categories in between open.
#
# Leave-one-out (LOO) estimates how well the model predicts new rows. ArviZ warns if that estimate
# is unreliable for some rows, as it is for a few here.

# %%
chains = gibbs.to_arviz(train)
print(
    "median R-hat:", round(float(az.rhat(chains, var_names=["psiphi_m0"])["psiphi_m0"].median()), 3)
)
print(az.loo(chains))

# %% [markdown]
# LOO needs exact draws, which SVI does not give. `compare` ranks any fits by held-out rows instead.
# An `elpd_diff` of less than about twice its `dse` may be chance.

# %%
too_small = DeepMMLDA(2, random_state=0).fit(train)
print(compare({"deep": deep, "gibbs": gibbs, "two categories": too_small}, held_out).round(1))

# %% [markdown]
# The guide is the network that infers a row's proportions in one pass. A Pareto k above 0.7 means
# that it misses part of that row's posterior. `to_arviz` refines the guide's answer, and we check
# the result against NUTS, an exact sampler.

# %%
row = held_out[:1]
print("Pareto k:", deep.pareto_k(row).round(2))
draws = {"to_arviz": deep.to_arviz(row, n_draws=400), "NUTS": deep.nuts(row, Sampling(draws=200))}
category = deep.predict(row, "c0")[0]

_, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
left.plot(chains.sample_stats["data_log_likelihood"].T, linewidth=0.8)
left.set(title="Four Gibbs chains", xlabel="draw", ylabel="log-likelihood")
for name, result in draws.items():
    share = result.posterior["theta_c0"].sel(category_c0=category).to_numpy().ravel()
    right.hist(share, bins=25, range=(0, 1), density=True, histtype="step", label=name)
right.set(
    title="One row under Deep-mMLDA", xlabel="share of its largest category", ylabel="density"
)
right.legend(loc="upper left")
plt.savefig("svi_against_mcmc.png", dpi=80)
