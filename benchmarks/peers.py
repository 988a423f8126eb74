"""tomotopy, scikit-learn's clusterings, and the same model under plain Pyro."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import tomotopy
from scipy import sparse
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import KBinsDiscretizer, normalize, scale

from benchmarks.common import timed
from pyro_mmlda import DeepMMLDA
from pyro_mmlda.models.likelihoods import Mixture


def documents(counts):
    rows = zip(counts.indptr[:-1], counts.indptr[1:], strict=True)
    words = np.arange(counts.shape[1]).astype(str).astype(object)
    return [
        np.repeat(words[counts.indices[a:b]], counts.data[a:b].astype(int)).tolist()
        for a, b in rows
    ]


def joined(X, seed=0):
    """All modalities side by side, with long ones thinned to 200 tokens a row."""
    rng, parts = np.random.default_rng(seed), []
    for counts in X.values():
        share = min(1, 200 / counts.sum(1).mean()) if len(X) > 1 else 1
        thinned = rng.binomial(counts.data.round().astype(int), share)
        parts.append(sparse.csr_array((thinned, counts.indices, counts.indptr), counts.shape))
    return sparse.hstack(parts, "csr")


def with_documents(model, counts):
    for words in documents(counts):
        # It drops an empty document, which would shift the rows.
        model.add_doc(words or ["0"])
    return model


def train(model, n_sweeps, workers=2):
    """The seconds that the sweeps take. Loading the documents is not counted."""
    with warnings.catch_warnings(action="ignore"):
        return timed(model.train, n_sweeps, workers=workers)[1]


def tomotopy_lda(counts, n_topics, seed=0):
    model = with_documents(tomotopy.LDAModel(k=n_topics, seed=seed), counts)
    return model, train(model, 500)


def topic_matrix(model, width):
    n_topics = getattr(model, "k2", model.k)
    topics = np.full((n_topics, width), 1e-7)
    topics[:, np.array(model.used_vocabs, int)] = [
        model.get_topic_word_dist(k) for k in range(n_topics)
    ]
    return topics / topics.sum(1, keepdims=True)


def largest_topics(model):
    return [np.argmax(document.get_topic_dist()) for document in model.docs]


def prepared(X):
    """For scikit-learn: the views side by side, each at unit total variance."""
    views = []
    for x in X.values():
        if sparse.issparse(x):
            x = sparse.csr_array(
                TfidfTransformer(use_idf=x.nnz < 0.1 * np.prod(x.shape)).fit_transform(x.sqrt())
            )
        else:
            x = sparse.csr_array(scale(x))
        views.append(x / np.sqrt((x * x).sum() / x.shape[0] - np.square(x.mean(0)).sum()))
    return sparse.hstack(views, "csr")


def clusterings(X, n_clusters, seed):
    """Each peer's labels."""
    joint = prepared(X)
    points = normalize(PCA(min(128, min(joint.shape) - 1), random_state=seed).fit_transform(joint))
    spectral = SpectralClustering(n_clusters, affinity="nearest_neighbors", random_state=seed)
    tokens = {name: _as_tokens(x) for name, x in X.items()}
    with warnings.catch_warnings(action="ignore"):
        return {
            "k-means": KMeans(n_clusters, n_init=10, random_state=seed).fit_predict(points),
            "spectral": spectral.fit_predict(points),
            "tomotopy": largest_topics(tomotopy_lda(joined(tokens, seed), n_clusters, seed)[0]),
        }


def _as_tokens(x):
    """LDA needs counts: fractions are scaled to 200 a row, and real values become quartiles."""
    if not sparse.issparse(x):
        quartiles = KBinsDiscretizer(4, quantile_method="linear")
        with warnings.catch_warnings(action="ignore"):
            return sparse.csr_array(quartiles.fit_transform(x))
    return x if (x.data % 1 == 0).all() else x * (200 / x.sum(1).mean())


class DenseMultinomial(Mixture):
    def forward(self, proportions, totals):
        return dist.Multinomial(int(totals.max()), proportions @ self.logits.softmax(-1))


def plain_svi(data, seed=0):
    """Stock SVI over the same model, guide and start, with stock `Multinomial` sites."""
    likelihoods = {name: DenseMultinomial() for name in data.X}
    estimator = DeepMMLDA(
        data.concepts, data.n_topics, likelihoods=likelihoods, device="cpu", random_state=seed
    )
    model, guide, batch = estimator.build(data.X)
    return pyro.infer.SVI(
        model, guide, pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO()
    ), batch
