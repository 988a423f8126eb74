"""Bringing a model that was saved in format 1 up to date."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from pyro_mmlda.data.outliers import Usual, UsualCounts
from pyro_mmlda.models.sticks import STANDARD_ALPHA


def from_format_1(description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Change both in place."""
    parameters, facts = description["parameters"], description["facts"]
    if training := parameters.get("training"):
        # These two were the defaults, which now depend on the model.
        steps, hiding = training.pretraining_steps, training.hiding
        parameters["training"] = replace(
            training,
            pretraining_steps=None if steps == 20 else steps,
            hiding=None if hiding == 0.1 else hiding,
        )
    if "structure_" not in facts:
        return
    # A row's length is all that the file knows of the training rows, and bounds its peak too.
    counted = [name for name, kind in facts["schema_"].kinds.items() if kind != "real"]
    usual: Any = {name: UsualCounts(*[facts["row_lengths_"][name]] * 2) for name in counted}
    facts["usual_"] = Usual({} if parameters["weights"] is None else usual)
    facts["n_observed_"] = dict.fromkeys(facts["schema_"].kinds, facts["n_rows_"])
    facts["familiar_"] = None
    facts["label_counts_"] = {}
    facts["awaited_"] = []
    facts["row_totals_"] = {}  # A mean length does not make a distribution.
    if training and parameters["priors"].anchor is None:
        anchors = {name: _anchor(name, facts, tensors) for name in facts["structure_"].widths}
        facts["priors_"] = facts["priors_"].with_anchors(anchors)
    # A latent that a variant drew inside a prior had that prior as its guide, as a new one does.
    # What format 1's guides lack besides begins at a value that changes nothing.
    description["unsaved"] = (
        r"guide\.((added|amounts)\..*|encoders\.\d+\.bias)|model\.nodes\.\d+\.centre"
    )
    parameters |= {key: _as_blends(parameters[key]) for key in parameters.keys() & {"likelihoods"}}
    facts["schema_"] = replace(facts["schema_"], takes_holes=_blended(parameters, facts))
    facts["engine_facts_"] = facts.get("slots_", {})
    if "draw_shape_" in facts:
        facts["engine_facts_"] = {
            "draw_shape": facts["draw_shape_"],
            "digest": facts["training_digest_"],
        }
    facts["engine_facts_"] = facts["engine_facts_"] | {"start": {}}
    if facts.get("slots_"):
        facts["priors_"] = replace(facts["priors_"], alpha=STANDARD_ALPHA)  # Whatever was asked.
        for rnn in "model.topics.sticks", "model.topics.links":
            _unroll_rnn(rnn, tensors)
    moves = {
        "model.topics.": f"model.nodes.{len(facts['structure_'].members)}.",
        "guide.topics.": "guide.parents.0.",
        "draws.": "chains.",
    }
    for old, new in moves.items():
        for name in [name for name in tensors if name.startswith(old)]:
            tensors[new + name.removeprefix(old)] = tensors.pop(name)


def _as_blends(option: Any) -> Any:
    """What format 1 calls "gaussian" is now "blend"."""
    if isinstance(option, dict):
        return {name: _as_blends(choice) for name, choice in option.items()}
    return "blend" if option == "gaussian" else option


def _blended(parameters: dict[str, Any], facts: dict[str, Any]) -> list[str]:
    option, names = parameters.get("likelihoods"), facts["schema_"].kinds
    chosen = option if isinstance(option, dict) else dict.fromkeys(names, option)
    return [name for name, choice in chosen.items() if choice == "blend"]


def _anchor(modality: str, facts: dict[str, Any], tensors: dict[str, Tensor]) -> float:
    """The file says 0.2 whichever the data chose, but the decoder's prior still shows it."""
    likelihood = f"model.likelihoods.{list(facts['structure_'].widths).index(modality)}"
    is_replaced = "partial" in set(facts["history_"].get("stage", ()))
    if is_replaced or (concentration := tensors.get(f"{likelihood}.concentration")) is None:
        rows = tensors.get(f"{likelihood}.anchor_rows")
        return 0.2 if rows is None or rows.any() else 0.0
    anchored = float((concentration - facts["priors_"].beta[modality]).sum())
    length = facts["weighting_"].multipliers[modality] * facts["row_lengths_"][modality]
    return 0.0 if anchored <= 0 else 0.2 if anchored < 0.21 * length * facts["n_rows_"] else 1.0


def _unroll_rnn(prefix: str, tensors: dict[str, Tensor]) -> None:
    """From an `nn.RNN`, whose input was always 0, to its bare cell."""
    old = {
        name: tensors.pop(f"{prefix}.rnn.{name}_l0")
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    }
    tensors[f"{prefix}.cell.weight"] = old["weight_hh"]
    tensors[f"{prefix}.cell.bias"] = old["bias_ih"] + old["bias_hh"]
