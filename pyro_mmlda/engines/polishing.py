"""Whether a fit by SVI ends by polishing its parts, and for how long."""

from dataclasses import replace

from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.engines.amortized import AmortizedEngine
from pyro_mmlda.models.likelihoods import Mixture
from pyro_mmlda.models.priors import Priors
from pyro_mmlda.posterior.polish import Effort, polish
from pyro_mmlda.start.choices import Choice
from pyro_mmlda.start.memberships import Start

_LEAST_PASSES, _MOST_PASSES, _WORK = 20, 60, 450_000_000
_LEAST_PAIRS, _MOST_PAIRS, _PAIRS_TIMES_TOKENS = 4, 16, 48


def polish_parts(engine: AmortizedEngine, start: Start, rows: Batcher, stated: Priors) -> bool:
    """Polish if that is right and affordable, and say whether it was."""
    model, structure = engine.model, engine.model.structure
    observed = [concept for concept, names in structure.members.items() if names]
    is_due = (
        engine.is_built_in()
        and stated.anchor is None
        and set(start.parts) == set(observed)
        and any(isinstance(likelihood, Mixture) for _, likelihood in model.likelihoods.items())
    )
    if not is_due:
        return False
    effort = _affordable_effort(engine, start, rows)
    if effort.n_passes < _LEAST_PASSES or len(start.sample) < len(rows):
        choice = Choice("by SVI", "The data is too large to polish them.")
    elif not all(map(start.are_mixtures, observed)):
        choice = Choice(
            "by SVI", "The rows vary more than the model allows, which would bend them."
        )
    else:
        choice = Choice("polished", "They were fitted last under each row's own posterior.")
        # Above other nodes, a wider prior could not be told from weaker links.
        _polish(
            engine, start.sample.whole(), effort, stated.alpha is None and not structure.parents
        )
    for concept in observed:
        start.choices[concept]["decoders"] = choice
    return choice.value == "polished"


def _polish(engine: AmortizedEngine, batch: Batch, effort: Effort, fits_spread: bool) -> None:
    model, usual = engine.model, engine.model.topics.prior_scale
    polish(model, batch, engine.guided_numbers(batch), effort, fits_spread)
    engine.guide.invert_decoders()
    if fits_spread:
        alpha = model.priors.alpha * (usual / model.topics.prior_scale) ** 2
        model.priors = replace(model.priors, alpha=alpha)


def _affordable_effort(engine: AmortizedEngine, start: Start, rows: Batcher) -> Effort:
    structure, batch = engine.model.structure, start.batch
    sizes = structure.sizes.values()
    entries = rows.n_entries() + len(rows) * engine.dense_width() + sum(structure.widths.values())
    work = entries * max(sizes) + len(rows) * sum(size**3 // 10 + 100 for size in sizes)
    # With few tokens for each part a posterior is far from normal, and takes more draws.
    tokens = sum(float(batch.totals[m].abs() @ batch.row_weights(m)) for m in batch.values) / len(
        batch
    )
    wanted = round(_PAIRS_TIMES_TOKENS * sum(structure.n_categories.values()) / tokens)
    affordable = _LEAST_PAIRS * _WORK // (_MOST_PASSES * work)
    return Effort(
        min(_MOST_PASSES, _WORK // work), max(_LEAST_PAIRS, min(wanted, affordable, _MOST_PAIRS))
    )
