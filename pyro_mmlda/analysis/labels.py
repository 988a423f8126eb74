"""The names and labels of a topic model's dimensions."""

import numpy as np
import pandas as pd

from pyro_mmlda.analysis.export import Labels
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.structure import Structure
from pyro_mmlda.models import sites


def topic_labels(structure: Structure, schema: Schema, rows: pd.Index) -> Labels:
    dims = {sites.latent(): ["latent"], sites.proportions(): ["topic"]}
    coords = {"row": _distinct(rows)}
    for concept in structure.members:
        category = f"category_{concept}"
        dims[sites.latent(concept)] = dims[sites.proportions(concept)] = [category]
        dims[sites.links(concept)] = ["topic", category]
    for modality in structure.widths:
        owners, feature = structure.owners(modality), f"feature_{modality}"
        category = f"category_{'+'.join(owners)}"
        dims[sites.observation(modality)] = [feature]
        dims[sites.components(modality)] = [category, feature]
        dims[sites.topic_features(modality)] = ["topic", feature]
        if modality in schema.columns:
            coords[feature] = _distinct(pd.Index(schema.columns[modality]))
    return Labels(dims, coords)


def _distinct(labels: pd.Index) -> np.ndarray:
    """Labels that netCDF can store and ArviZ can select by: a repeated one gets its position."""
    if labels.is_unique and pd.api.types.is_numeric_dtype(labels):
        return labels.to_numpy()
    repeated = labels.duplicated(keep=False)
    return np.array([f"{x} ({n})" if repeated[n] else str(x) for n, x in enumerate(labels)])
