"""Whether a fit by SVI ends by polishing its parts, and for how long."""

from dataclasses import replace

from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.engines.amortized import AmortizedEngine
from pyro_mmlda.models.likelihoods import Mixture
from pyro_mmlda.models.priors import Priors
from pyro_mmlda.posterior.polish import polish
from pyro_mmlda.start.choices import Choice
from pyro_mmlda.start.memberships import Start

_LEAST_PASSES, _MOST_PASSES, _WORK = 20, 60, 450_000_000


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
    n_passes = min(_MOST_PASSES, _WORK // _work_of_a_pass(engine, rows))
    if n_passes < _LEAST_PASSES or len(start.sample) < len(rows):
        choice = Choice("by SVI", "The data is too large to polish them.")
    elif not all(map(start.are_mixtures, observed)):
        choice = Choice(
            "by SVI", "The rows vary more than the model allows, which would bend them."
        )
    else:
        choice = Choice("polished", "They were fitted last under each row's own posterior.")
        # Above other nodes, a wider prior could not be told from weaker links.
        _polish(
            engine, start.sample.whole(), n_passes, stated.alpha is None and not structure.parents
        )
    for concept in observed:
        start.choices[concept]["decoders"] = choice
    return choice.value == "polished"


def _polish(engine: AmortizedEngine, batch: Batch, n_passes: int, fits_spread: bool) -> None:
    model, usual = engine.model, engine.model.topics.prior_scale
    polish(model, batch, engine.guided_numbers(batch), n_passes, fits_spread)
    engine.guide.invert_decoders()
    if fits_spread:
        alpha = model.priors.alpha * (usual / model.topics.prior_scale) ** 2
        model.priors = replace(model.priors, alpha=alpha)


def _work_of_a_pass(engine: AmortizedEngine, rows: Batcher) -> int:
    sizes, widths = engine.model.structure.sizes.values(), engine.model.structure.widths.values()
    entries = rows.n_entries() + len(rows) * engine.dense_width() + sum(widths)
    return entries * max(sizes) + len(rows) * sum(size**3 // 10 + 100 for size in sizes)
