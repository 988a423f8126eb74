"""The names and labels of a topic model's dimensions."""

import numpy as np
import pandas as pd

from pyro_mmlda.analysis.export import Labels
from pyro_mmlda.data.schema import Schema
from pyro_mmlda.data.structure import TOPICS, Structure
from pyro_mmlda.kernels.normals import WIDEST_FULL
from pyro_mmlda.models import sites


def topic_labels(structure: Structure, schema: Schema, rows: pd.Index) -> Labels:
    dims, coords = {}, {"row": _distinct(rows)}
    names = {node: "topic" if node == TOPICS else f"category_{node}" for node in structure.sizes}
    for node, name in names.items():
        dims[sites.latent(node)] = ["latent" if node == TOPICS else name]
        dims[sites.proportions(node)] = [name]
    for concept, parent in structure.parents.items():
        dims[sites.links(concept)] = [names[parent], names[concept]]
    for modality in structure.widths:
        owners, feature = structure.owners(modality), f"feature_{modality}"
        category = f"category_{'+'.join(owners)}"
        dims[sites.observation(modality)] = [feature]
        dims[sites.components(modality)] = [category, feature]
        dims[sites.top_features(modality)] = [names[structure.top], feature]
        dims[sites.means(modality)] = [category, feature]
        factor_columns = [f"factor_{modality}"] * (structure.widths[modality] <= WIDEST_FULL)
        dims[sites.scales(modality)] = [category, feature, *factor_columns]
        for name in schema.covariates.content.get(modality, ()):
            dims[sites.effect(name, modality)] = [f"column_{name}", feature]
        if modality in schema.columns:
            coords[feature] = _distinct(pd.Index(schema.columns[modality]))
    for name in schema.covariates.prevalence:
        dims[sites.effect(name, None)] = [f"column_{name}", names[structure.top]]
    for name, encoding in schema.encodings.items():
        coords[f"column_{name}"] = _distinct(pd.Index(encoding.names()))
    return Labels(dims, coords)


def _distinct(labels: pd.Index) -> np.ndarray:
    """Labels that netCDF can store and ArviZ can select by: a repeated one gets its position."""
    if labels.is_unique and pd.api.types.is_numeric_dtype(labels):
        return labels.to_numpy()
    repeated = labels.duplicated(keep=False)
    return np.array([f"{x} ({n})" if repeated[n] else str(x) for n, x in enumerate(labels)])
