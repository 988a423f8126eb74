"""Columns and modalities that first come in `partial_fit`.

The functions here settle the facts of a private copy of the fit, whose attributes they replace.
"""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from pyro_mmlda.data.multimodal import MultimodalData
from pyro_mmlda.data.outliers import Usual
from pyro_mmlda.data.schema import Schema, check_single_precision
from pyro_mmlda.data.structure import FLAT_CONCEPT
from pyro_mmlda.data.totals import RowTotals
from pyro_mmlda.data.weights import Weights, mean_lengths
from pyro_mmlda.engines.resizing import add_columns, with_modalities
from pyro_mmlda.estimators.awaited import having_rows, without
from pyro_mmlda.models.likelihoods import resolve_likelihoods
from pyro_mmlda.models.priors import Concentrations

if TYPE_CHECKING:
    from pyro_mmlda.estimators.mmlda import DeepMMLDA


def admit_columns(fit: "DeepMMLDA", given: MultimodalData) -> None:
    schema = fit.schema_.with_vocabularies(given)
    if schema == fit.schema_:
        return
    engine = copy.deepcopy(fit.modules_)
    for name in (name for name in schema.kinds if schema.width(name) > fit.schema_.width(name)):
        rows, length = fit._rows_behind(name)
        tokens = engine.memory.amounts[name] if engine.memory else rows * length
        places = np.arange(fit.schema_.width(name))
        add_columns(engine, name, schema.width(name), torch.from_numpy(tokens), places)
    fit.schema_ = engine.schema = schema
    fit._hold(engine)


def admit_modalities(fit: "DeepMMLDA", given: MultimodalData) -> None:
    if not fit.awaited_:
        return
    seen = having_rows(given, fit.likelihoods)
    if not (names := [name for name in fit.awaited_ if name in seen]):
        return
    others = [name for name in (*fit.schema_.kinds, *fit.awaited_) if name not in names]
    fit.awaited_ = [name for name in fit.awaited_ if name not in names]
    likelihoods = resolve_likelihoods(without(fit.likelihoods, others), names)
    kinds = {name: likelihood.kind for name, likelihood in likelihoods.items()}
    own = given.select(names)
    own.tables = {}
    added = Schema.of(own, kinds, takes_holes=[m for m in names if likelihoods[m].takes_holes])
    data, fit.schema_ = added.check_training(own), fit.schema_.joined(added)
    check_single_precision(data, added, training=True)
    weights = Weights.resolve(without(fit.weights, others), data, fit.schema_)
    fit.weighting_ = fit.weighting_.joined(weights)
    if fit.weights is not None:
        usual = fit.usual_.modalities | Usual.of(data, added).modalities
        fit.usual_ = replace(fit.usual_, modalities=usual)
    fit.row_lengths_ = fit.row_lengths_ | mean_lengths(data)
    fit.n_observed_ = fit.n_observed_ | dict.fromkeys(names, 0)
    no_rows = {name: RowTotals(0, 0, np.zeros(0)) for name in names if kinds[name] == "tokens"}
    fit.row_totals_ = fit.row_totals_ | no_rows
    _extend_engine(fit, data)


def _extend_engine(fit: "DeepMMLDA", data: MultimodalData) -> None:
    names, fitter, structure = list(data.matrices), fit._fitter(), fit.structure_
    declared = {FLAT_CONCEPT: names}
    if hasattr(fit.concepts, "items"):
        declared = {concept: x.modalities for concept, x in fit.concepts.items()}
    structure = replace(
        structure,
        members={
            c: x + [m for m in names if m in declared[c]] for c, x in structure.members.items()
        },
        widths={name: fit.schema_.width(name) for name in fit.schema_.kinds},
    )
    beta = Concentrations.resolve(fitter.priors, fitter.default_priors, structure).beta
    anchors = {name: fit.priors_.anchor_of(name) for name in fit.structure_.widths}
    priors = replace(fit.priors_, beta=beta | fit.priors_.beta)
    priors = priors.with_anchors(anchors | dict.fromkeys(names, 0.0))
    facts = fit.schema_, structure, priors
    fit._hold(with_modalities(fit.modules_, fitter.blank, *facts, fit._batcher(data).whole()))
