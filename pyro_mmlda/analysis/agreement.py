"""How the levels of a fit agree with known classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyro_mmlda.analysis.fit import TOPIC, Fit
from pyro_mmlda.analysis.metrics import matched_accuracy, nmi
from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.labels import index_of, one_per_row, shared_index
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData


@dataclass(frozen=True)
class Agreement:
    """Of one level, over the rows whose class is known."""

    truth: Array
    found: Array
    n_categories: int
    label_accuracy: float | None
    """The share of rows for which `predict_label` is right, if the level was taught labels."""

    @property
    def accuracy(self) -> float:
        return matched_accuracy(self.truth, self.found)

    @property
    def nmi(self) -> float:
        return nmi(self.truth, self.found)

    def counts(self) -> pd.DataFrame:
        """The rows of each class in each category."""
        table = pd.crosstab(self.truth, self.found)
        return table.reindex(columns=range(self.n_categories), fill_value=0)


def agreements(fit: Fit, data: MultimodalData, labels: Any) -> dict[str, Agreement]:
    """`labels` has each row's class, or None, under a concept's name or "topic"."""
    found, structure = {}, fit.structure_
    for name, classes in known_classes(fit, data, labels).items():
        is_known, concept = pd.notna(classes), name if name in structure.members else None
        truth, share = classes[is_known], None
        if name in fit.label_counts_:
            share = float((fit.predict_label(data, name)[is_known].astype(object) == truth).mean())
        size = structure.sizes[structure.node(concept)]
        found[name] = Agreement(truth, fit.predict(data, concept)[is_known], size, share)
    return found


def known_classes(fit: Fit, data: MultimodalData, labels: Any) -> dict[str, Array]:
    """A user's `labels`, checked against the levels and the rows."""
    keys = [*fit.structure_.members, TOPIC]
    if not isinstance(labels, Mapping | pd.DataFrame):
        raise ValueError(f"labels must be a dict or a DataFrame, with keys from {keys}.")
    if TOPIC in labels and TOPIC in fit.structure_.members and fit.structure_.n_topics:
        raise ValueError(
            f"labels[{TOPIC!r}] could mean the topics or the concept of that name. Rename the "
            "concept, or leave those labels out."
        )
    checked = {}
    for key, values in labels.items():
        check_name("key of labels", key, keys)
        # As objects, or NumPy would turn a NaN among strings into the class "nan".
        cells = np.array(values, dtype=object) if isinstance(values, list | tuple) else values
        checked[key] = one_per_row(f"labels[{key!r}]", cells, "X", len(data), data.index)
        if pd.isna(checked[key]).all():
            raise ValueError(f"labels[{key!r}] gives no row a class. Leave it out.")
    # Even if X has no row labels, those of two Series must agree.
    shared_index({f"labels[{key!r}]": index_of(values) for key, values in labels.items()})
    return checked
