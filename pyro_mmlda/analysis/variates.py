"""The checked form of canonical variates that a user passes in."""

from collections.abc import Mapping
from typing import Any

from pyro_mmlda.data.labels import column_order
from pyro_mmlda.data.multimodal import MultimodalData


def as_variates(
    variates: Mapping[str, Any], observed: Mapping[str, Any] | None = None
) -> MultimodalData:
    """(rows, components) views of one shape, with labelled components in one order."""
    data = MultimodalData(variates, observed).with_covariates(())
    data.refuse_holes()
    shapes = {name: view.shape for name, view in data.matrices.items()}
    if len(set(shapes.values())) != 1 or any(len(shape) != 2 for shape in shapes.values()):
        raise ValueError(f"The views must all be (rows, components) of one shape, not {shapes}.")
    labelled = list(data.columns)
    for name in labelled[1:]:
        first = labelled[0]
        order = column_order(
            data.columns[name], data.columns[first], f"view {name!r}", f"view {first!r}"
        )
        if order is not None:
            data.matrices[name] = data.matrices[name][:, order]
            data.columns[name] = data.columns[first]
    return data
