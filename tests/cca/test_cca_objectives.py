"""The objectives against their definitions, finite differences and hostile views."""

import numpy as np
import pytest
import scipy.linalg
import torch
from torch.autograd import gradcheck

from pyro_mmlda.cca import dcca_objective, gcca_objective
from pyro_mmlda.cca.projection import Moments


def related_views(n_rows=40, widths=(3, 4, 5), seed=0):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, dtype=torch.float64, generator=generator)

    shared = normal(n_rows, 2)
    return [(shared @ normal(2, w) + normal(n_rows, w) + 3).requires_grad_() for w in widths]


def random_mask(n_rows, n_views=3):
    return torch.from_numpy(np.random.default_rng(1).random((n_rows, n_views)) > 0.25)


def value_and_gradients(objective, views, *args, **kwargs):
    views = [view.detach().clone().requires_grad_() for view in views]
    value = objective(views, *args, **kwargs)
    return value.detach(), torch.autograd.grad(value, views)


def eigenvalues_by_definition(views, ridge, weights, observed):
    """Of the weighted sum of n x n projections, relative to the weighted sum of centrings."""
    rows = observed.sum(1) > 1
    projections = centrings = 0
    for view, weight, seen in zip(views, weights, observed[rows].double().numpy().T, strict=True):
        centring = np.diag(seen) - np.outer(seen, seen) / seen.sum()
        H = centring @ view.detach()[rows].numpy()
        within = H.T @ H + ridge * (len(H) - 1) * np.eye(H.shape[1])
        projections += weight * H @ np.linalg.solve(within, H.T)
        centrings += weight * centring
    values = np.linalg.eigvals(np.linalg.pinv(centrings, rcond=1e-10) @ projections)
    return sum(weights) * np.sort(values.real)[::-1]


@pytest.mark.parametrize("n_rows", [10, 40], ids=["wider than tall", "tall"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("weights", [[1, 1, 1], [0.5, 2, 1]])
def test_gcca_has_the_defined_value_and_its_gradient(n_rows, masked, weights):
    views = related_views(n_rows)
    mask = random_mask(n_rows) if masked else torch.ones(n_rows, 3, dtype=torch.bool)

    def S(*views):
        return gcca_objective(
            views, 2, ridge=0.1, weights=weights, observed=mask if masked else None
        )

    expected = eigenvalues_by_definition(views, 0.1, weights, mask)[:2].sum()
    assert S(*views).item() == pytest.approx(expected, abs=1e-8)
    assert gradcheck(S, views, fast_mode=True)


@pytest.mark.parametrize("n_components", [1, 3])
@pytest.mark.parametrize("ridge", [0, 0.1])
def test_dcca_gradient(n_components, ridge):
    views = related_views(15, (3, 4))
    assert gradcheck(lambda *v: dcca_objective(v, n_components, ridge=ridge), views)


def test_two_views_give_the_cosines_of_the_principal_angles():
    views = related_views(widths=(4, 5))
    angles = scipy.linalg.subspace_angles(*((v - v.mean(0)).detach().numpy() for v in views))
    expected = np.sort(np.cos(angles))[-3:].sum()
    assert dcca_objective(views, 3).item() == pytest.approx(expected, abs=1e-9)
    assert gcca_objective(views, 3).item() == pytest.approx(3 + expected, abs=1e-9)


def test_equation_19_is_not_the_gradient():
    views = related_views()
    centred = [(view - view.mean(0)).detach().numpy() for view in views]
    H = np.hstack(centred)
    W = scipy.linalg.eigh(H.T @ H, scipy.linalg.block_diag(*(h.T @ h for h in centred)))[1][:, -2:]
    value, gradients = value_and_gradients(gcca_objective, views, 2)
    # Enlarging every view leaves S as it is, yet eq. 19 gives that direction a slope of 2 S.
    assert gcca_objective([1.5 * view for view in views], 2).item() == pytest.approx(value.item())
    assert (2 * H @ W @ W.T * H).sum() == pytest.approx(2 * value.item())
    assert (torch.cat(gradients, 1).numpy() * H).sum() == pytest.approx(0, abs=1e-8)


def hostile_views(case):
    a, b = (view.detach() for view in related_views(widths=(4, 4)))
    whitened = torch.linalg.qr(torch.cat([a - a.mean(0), b - b.mean(0)], 1)).Q
    return {
        "identical": [a, a],
        "whitened alike": [whitened[:, :4], whitened[:, :4]],
        "whitened apart": [whitened[:, :4], whitened[:, 4:]],
        "constant columns": [torch.cat([v, torch.full_like(v, 0.1)], 1) for v in (a, b)],
        "collinear columns": [torch.cat([v, v @ v[:4]], 1) for v in (a, b)],
        "one dead": [a, torch.zeros_like(b)],
        "all dead": [torch.full_like(a, 0.1), torch.full_like(b, 0.7)],
        "wider than tall": [a[:5], b[:5]],
    }[case]


@pytest.mark.parametrize(
    ("case", "correlation"),
    [
        ("identical", 3),
        ("whitened alike", 3),
        ("whitened apart", 0),
        ("constant columns", None),
        ("collinear columns", None),
        ("one dead", 0),
        ("all dead", 0),
        ("wider than tall", 3),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_degenerate_views(case, correlation, dtype):
    views = [view.to(dtype) for view in hostile_views(case)]
    if correlation is None:
        correlation = dcca_objective([view[:, :4] for view in views], 3).item()
    expected = {dcca_objective: correlation, gcca_objective: (case != "all dead") * 3 + correlation}
    for objective, exact in expected.items():
        # A small ridge may lower the value a little, and never raises it.
        for ridge, least in (1e-3, 0.95 * exact), (0, exact):
            value, gradients = value_and_gradients(objective, views, 3, ridge=ridge)
            assert least - 1e-3 <= value <= exact + 1e-3
            assert all(gradient.abs().max() < 100 for gradient in gradients)


@pytest.mark.parametrize("objective", [dcca_objective, gcca_objective])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float32, 1e-30),
        (torch.float32, 1e30),
        (torch.float64, 1e-250),
        (torch.float64, 1e250),
    ],
)
def test_any_scale(objective, dtype, scale):
    a, b = (view.to(dtype) for view in related_views(widths=(3, 4)))
    value, gradients = value_and_gradients(objective, [a, b], 2)
    scaled_value, scaled_gradients = value_and_gradients(objective, [a * scale, b], 2)
    torch.testing.assert_close(scaled_value, value)
    torch.testing.assert_close(scaled_gradients[0] * scale, gradients[0])
    ridged, gradients = value_and_gradients(objective, [a * scale, b], 2, ridge=0.1)
    assert ridged < value and all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("n_rows", [10, 40])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
def test_lower_precisions_follow_float64(n_rows, dtype, tolerance):
    views, mask = [view.to(dtype) for view in related_views(n_rows)], random_mask(n_rows)
    found, expected = (
        value_and_gradients(gcca_objective, given, 2, ridge=0.01, observed=mask)
        for given in (views, [view.double() for view in views])
    )
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0, check_dtype=False)


def test_a_weight_of_zero_drops_the_view():
    views, mask = related_views(), random_mask(40)
    value, gradients = value_and_gradients(
        gcca_objective, views, 2, weights=[1, 0, 1], observed=mask
    )
    expected, kept = value_and_gradients(gcca_objective, views[::2], 2, observed=mask[:, ::2])
    torch.testing.assert_close((value, gradients[::2]), (expected, kept))
    assert not gradients[1].any()


def test_missing_rows_may_hold_anything():
    views, mask = related_views(), random_mask(40)
    mask[:, 2] = False
    holed = [view.where(seen[:, None], torch.nan) for view, seen in zip(views, mask.T, strict=True)]
    found = value_and_gradients(gcca_objective, holed, 2, observed=mask)
    torch.testing.assert_close(found, value_and_gradients(gcca_objective, views, 2, observed=mask))
    assert not found[1][0][~mask[:, 0]].any()


def test_agreeing_views_reach_the_bound_despite_missing_rows():
    view = related_views()[0]
    S = gcca_objective([view, view + 1, -view], 3, weights=[1, 2, 3], observed=random_mask(40))
    assert S.item() == pytest.approx(18)


@pytest.mark.parametrize("objective", [dcca_objective, gcca_objective])
def test_nan_is_not_hidden(objective):
    a, b = (view.detach() for view in related_views(widths=(3, 4)))
    a[5, 1] = torch.nan
    assert objective([a, b], 2).isnan()


def test_moments_read_in_blocks_give_the_defined_eigenvalues():
    mask, weights = random_mask(60), [0.5, 2, 1]
    rows = mask.sum(1) > 1
    views = [
        (v.detach() * m[:, None])[rows] for v, m in zip(related_views(60), mask.T, strict=True)
    ]
    blocks = list(zip(*(view.split(7) for view in views), strict=True))
    _, agreement = Moments(lambda: blocks, mask[rows], weights).solve(2, ridge=0)
    expected = eigenvalues_by_definition(views, 0, weights, mask[rows])[:2]
    np.testing.assert_allclose(2 + 1.5 * agreement, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: gcca_objective(v, 4), "n_components=4 .* 3 columns"),
        (lambda v: gcca_objective(v, 0), "n_components"),
        (lambda v: gcca_objective([x[:3] for x in v], 3), "at least 4 rows, not 3"),
        (lambda v: gcca_objective(v[:1], 2), "at least 2 views .* not 1"),
        (lambda v: gcca_objective([v[0], v[1][:9]], 2), r"\(40, 3\), \(9, 4\)"),
        (lambda v: gcca_objective(v, 2, weights=[1, -1, 1]), "weights must be 3"),
        (lambda v: gcca_objective(v, 2, ridge=-1), "ridge"),
        (lambda v: gcca_objective(v, 2, observed=random_mask(40).T), r"shape \(40, 3\)"),
        (lambda v: dcca_objective(v, 2), "exactly 2 views, not 3"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(related_views())
