import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Independent, Multinomial, Normal, kl_divergence

from pyro_mmlda.data.sparse_rows import NARROW, SparseRows
from pyro_mmlda.distributions import DiagonalNormal, MixtureMultinomial, ProductMultinomial
from pyro_mmlda.kernels.sparse import matmul

PROBABILITIES = {
    MixtureMultinomial: lambda theta, w: theta @ w,
    ProductMultinomial: lambda theta, w: (theta @ w).softmax(-1),
}


def as_sparse(x):
    return SparseRows.of(x.numpy(), x.dtype)


def assert_same_with_gradients(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs)
    mixing = torch.randn_like(ours)
    gradients = [torch.autograd.grad(x, inputs, mixing, retain_graph=True) for x in (ours, theirs)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("family", PROBABILITIES)
@pytest.mark.parametrize("form", [as_sparse, torch.clone])
@given(
    n_rows=st.integers(1, 6),
    size=st.integers(1, 20),
    width=st.sampled_from([1, 5, NARROW + 1]),
    density=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_likelihoods_equal_pytorchs_dense_one(family, form, n_rows, size, width, density):
    counts = (5 * torch.rand(n_rows, width) * (torch.rand(n_rows, width) < density)).double()
    inputs = [torch.randn(s).double().requires_grad_() for s in [(n_rows, size), (size, width)]]
    theta, components = (x.softmax(-1) for x in inputs)
    reference = Multinomial(probs=PROBABILITIES[family](theta, components), validate_args=False)
    ours = family(theta, components).log_prob(form(counts))
    assert_same_with_gradients(ours, reference.log_prob(counts), inputs)


def test_a_sparse_product_equals_the_dense_one():
    x = torch.randn(7, 9).double() * (torch.rand(7, 9) < 0.3)
    weight = torch.randn(9, 4).double().requires_grad_()
    assert_same_with_gradients(matmul(as_sparse(x), weight), x @ weight, [weight])


@pytest.mark.parametrize("family", PROBABILITIES)
def test_draws_keep_each_rows_total_and_follow_its_probabilities(family):
    theta = torch.tensor([[0.5, 0.5], [0.9, 0.1], [0.1, 0.9], [0.3, 0.7]])
    components = torch.tensor([[0.8, 0.15, 0.05], [0.05, 0.15, 0.8]])
    totals = torch.tensor([0.0, 1, 7, 45_000])
    draws = family(theta, components, totals).sample((2000,))
    assert (draws.sum(-1) == totals).all()
    frequencies = draws.mean(0)[1:] / totals[1:, None]
    np.testing.assert_allclose(frequencies, PROBABILITIES[family](theta, components)[1:], atol=0.04)


@pytest.mark.parametrize("prior_shapes", [[(5, 3), ()], [(3,), (3,)], [(5, 3), (5, 3)]])
def test_the_diagonal_normal_equals_pytorchs(prior_shapes):
    inputs = [torch.rand(s).double().add(0.5).requires_grad_() for s in [(5, 3)] * 2 + prior_shapes]
    pairs = inputs[:2], inputs[2:]
    q, p = (DiagonalNormal(*pair).expand((5,)) for pair in pairs)
    stock_q, stock_p = (Independent(Normal(*pair), 1) for pair in pairs)
    assert_same_with_gradients(kl_divergence(q, p), kl_divergence(stock_q, stock_p), inputs)
    value = torch.randn(5, 3).double()
    assert_same_with_gradients(p.log_prob(value), stock_p.log_prob(value), inputs[2:])
    draws = q.sample((4000,))
    torch.testing.assert_close(draws.mean(0), stock_q.mean, rtol=0, atol=0.1)
    torch.testing.assert_close(draws.std(0), stock_q.stddev, rtol=0.06, atol=0)
