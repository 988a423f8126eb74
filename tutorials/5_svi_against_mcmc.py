# %% [markdown]
# # SVI against MCMC, in ArviZ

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
# Categories and topics are matched across chains, so R-hat means something. `psiphi_m0` is each
# topic's distribution over the features of `m0`, which the data identifies even where its two
# factors are free.

# %%
chains = gibbs.to_arviz(train)
print(
    "median R-hat:", round(float(az.rhat(chains, var_names=["psiphi_m0"])["psiphi_m0"].median()), 3)
)
print(az.loo(chains))

# %% [markdown]
# LOO needs exact draws, which SVI does not give. Held-out rows rank any fit.

# %%
too_small = DeepMMLDA(2, random_state=0).fit(train)
print(compare({"deep": deep, "gibbs": gibbs, "two categories": too_small}, held_out).round(1))

# %% [markdown]
# Pareto k says how good the bare guide is for a row. `to_arviz` refines the guide's answer, and
# NUTS checks the result.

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
