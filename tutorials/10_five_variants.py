# %% [markdown]
# # Five variants from the literature
#
# Each is one small class, fitted to data whose truth is known. The last four add latents, and the
# estimator writes their guides. Read the tutorial on writing a variant first.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.special import softmax
from torch import nn

from pyro_mmlda import Covariates, DeepMMLDA, DeepModel, Likelihood, MixtureMultinomial

rng = np.random.default_rng(0)


def documents(logits, n_tokens=100):
    """Rows with these logits. Topic 0 has the first ten words, topic 1 the next ten, and so on."""
    topics = np.kron(np.eye(logits.shape[1]), np.full(10, 0.1))
    return rng.multinomial(n_tokens, softmax(logits, 1) @ topics)


def planted_order(fit):
    """The fit's number for each of those topics."""
    return fit.components_["x"][:, ::10].argmax(0)


def draws_of(site, fit, X, rows=slice(1)):
    """Draws of a latent, along the first axis. One row is enough for a latent that rows share."""
    return fit.to_arviz(X, rows=rows, groups="posterior", n_draws=50).posterior[site][0].to_numpy()


# %% [markdown]
# ## A supervised head
#
# As in supervised LDA, a response is linear in the proportions. It is one more modality, so it
# shapes the topics in training, and `predict_modality` gives it for new rows.


# %%
class Regression(Likelihood):
    kind = "real"

    def setup(self, start):
        self.weights = nn.Parameter(start.means.clone())
        self.log_noise = nn.Parameter(start.variances.log() / 2)

    def forward(self, proportions, totals):
        return dist.Normal(proportions @ self.weights, self.log_noise.exp()).to_event(1)


logits = rng.normal(0, 2, (600, 3))
words, response = documents(logits), rng.normal(softmax(logits, 1) @ [[-1], [0], [2]], 0.1)
supervised = DeepMMLDA(3, likelihoods={"y": Regression()}, random_state=0)
supervised.fit({"x": words[:400], "y": response[:400]})
errors = supervised.predict_modality({"x": words[400:]}, "y") - response[400:]
print(f"variance explained in new rows: {1 - np.mean(errors**2) / response.var():.2f}")

# %% [markdown]
# ## Correlated topics
#
# The logits get a full covariance. `sample_shared` draws a latent that all rows share, and `start`
# says where its guide begins. Topics 0 and 1 are planted to go together, and so are 2 and 3.
# A softmax sees only differences between logits, so read the correlations against each other: the
# two pairs come out as opposed, though they were planted as independent.


# %%
class Correlated(DeepModel):
    def topic_prior(self):
        size = self.topics.n_latents
        root = self.sample_shared("root", dist.LKJCholesky(size), start=torch.eye(size))
        scale = self.sample_shared("scale", dist.LogNormal(self.origin, 1.0))
        return dist.MultivariateNormal(self.origin.expand(size), scale_tril=scale * root)


class CorrelatedMMLDA(DeepMMLDA):
    model_class = Correlated


covariance = 0.2 * np.eye(4) + 1.8 * np.kron(np.eye(2), np.ones((2, 2)))
X = documents(rng.multivariate_normal(np.zeros(4), covariance, 500), 200)
correlated = CorrelatedMMLDA(4, random_state=0).fit(X)
roots = draws_of("root", correlated, X)[:, planted_order(correlated)]
correlations = (roots @ roots.swapaxes(1, 2)).mean(0)
print("correlations of the topics:", correlations.round(1), sep="\n")

# %% [markdown]
# ## Prevalence that varies with time
#
# A prior reads its rows' covariates from `self.batch`. Those named in `extra` are passed on to it,
# and have no effect of their own.


# %%
class Seasonal(DeepModel):
    def topic_prior(self):
        angle = 2 * torch.pi * self.batch.covariates["day"] / 365
        prior = dist.Normal(self.origin.expand(2, self.topics.n_latents), 2.0).to_event(2)
        waves = self.sample_shared("waves", prior)
        return dist.Normal(torch.cat([angle.sin(), angle.cos()], 1) @ waves, 1.0).to_event(1)


class SeasonalMMLDA(DeepMMLDA):
    model_class = Seasonal


def season(day):
    return np.sin(2 * np.pi * day / 365)[:, None] * [1.5, 0, -1.5]


day, calendar = rng.uniform(0, 730, 600), np.arange(365)
seasonal = SeasonalMMLDA(3, covariates=Covariates(extra=["day"]), random_state=0)
seasonal.fit({"x": documents(rng.normal(season(day))), "day": day})
shares = seasonal.transform({"x": np.zeros((365, 30)), "day": calendar})[:, planted_order(seasonal)]

# %% [markdown]
# ## A negative binomial with a size factor
#
# Cells differ in how much of their RNA is read. A plain `pyro.sample` in a likelihood gives each
# row a latent of its own, and `content_shift` lets the likelihood take a batch effect too. The
# site is named after the modality, so one class can serve several. A bare matrix is named "x".


# %%
class SizedNegativeBinomial(Likelihood):
    def setup(self, start):
        self.log_means = nn.Parameter((start.means + 0.1).log())
        self.log_shape = nn.Parameter(torch.ones(start.means.shape[1]))

    def forward(self, proportions, totals):
        size = pyro.sample(f"size_{self.modality}", dist.LogNormal(totals.new_zeros(()), 1.0))
        means = size[..., None] * (proportions @ self.log_means.exp())
        logits = means.log() + self.content_shift() - self.log_shape
        return dist.NegativeBinomial(self.log_shape.exp(), logits=logits).to_event(1)


types, sizes = rng.integers(3, size=400), rng.lognormal(0, 0.7, 400)
rna = rng.poisson(rng.gamma(5, sizes[:, None] * rng.gamma(1, 1, (3, 40))[types]))
cells = DeepMMLDA(3, likelihoods=SizedNegativeBinomial(), random_state=0).fit(rna)
found_sizes = draws_of("size_x", cells, rna, rows=slice(None)).mean(0)

# %% [markdown]
# ## Bayesian decoders
#
# A parameter of your own likelihood is a point estimate. Drawn with `sample_shared` instead, it
# gets a posterior, which narrows as rows are added.


# %%
class BayesianMixture(Likelihood):
    kind = "tokens"

    def setup(self, start):
        self.register_buffer("first", start.frequencies())

    def forward(self, proportions, totals):
        prior = dist.Dirichlet(torch.ones_like(self.first)).to_event(1)
        phi = self.sample_shared(f"phi_{self.modality}", prior, start=self.first)
        return MixtureMultinomial(proportions, phi, totals)


X = documents(rng.normal(0, 3, (320, 3)), 20)
for n_rows in 20, 320:
    bayesian = DeepMMLDA(3, likelihoods=BayesianMixture(), random_state=0).fit(X[:n_rows])
    spread = draws_of("phi_x", bayesian, X).std(0).mean()
    print(f"posterior standard deviation of a word's probability, {n_rows} rows: {spread:.3f}")

# %%
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
figure.colorbar(left.imshow(correlations, cmap="RdBu_r", vmin=-1, vmax=1))
left.set(title="Correlations of the topics", xticks=range(4), yticks=range(4))
middle.plot(calendar, shares)
middle.plot(calendar, softmax(season(calendar), 1), "k:", linewidth=1)
middle.set(title="Topics by season (dotted: planted)", xlabel="day", ylabel="proportion")
right.plot(np.log(sizes), np.log(found_sizes), ".", markersize=3)
right.set(title="Each cell's log size factor", xlabel="planted", ylabel="found")
figure.savefig("five_variants.png", dpi=80)
