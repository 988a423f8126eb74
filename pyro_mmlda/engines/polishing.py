"""Whether a fit by SVI ends by polishing its parts, and for how long."""

from dataclasses import replace

from pyro_mmlda.data.batch import Batcher
from pyro_mmlda.engines.amortized import AmortizedEngine
from pyro_mmlda.models.likelihoods import Mixture
from pyro_mmlda.models.priors import Priors
from pyro_mmlda.posterior.polish import polish
from pyro_mmlda.start.choices import Choice
from pyro_mmlda.start.memberships import Start

_LEAST_PASSES, _MOST_PASSES, _WORK = 20, 60, 300_000_000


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
    is_affordable = n_passes >= _LEAST_PASSES and len(start.sample) == len(rows)
    for concept in observed:
        start.choices[concept]["decoders"] = (
            Choice("polished", "They were fitted last under each row's own posterior.")
            if is_affordable
            else Choice("by SVI", "The data is too large to polish them.")
        )
    if is_affordable:
        batch, top = start.sample.whole(), model.topics
        # Above other nodes, a wider prior could not be told from weaker links.
        fits_spread = stated.alpha is None and not structure.parents
        usual = top.prior_scale
        polish(model, batch, engine.guided_numbers(batch), n_passes, fits_spread)
        if fits_spread:
            alpha = model.priors.alpha * (usual / top.prior_scale) ** 2
            model.priors = replace(model.priors, alpha=alpha)
    return is_affordable


def _work_of_a_pass(engine: AmortizedEngine, rows: Batcher) -> int:
    sizes, widths = engine.model.structure.sizes.values(), engine.model.structure.widths.values()
    entries = rows.n_entries() + len(rows) * engine.dense_width() + sum(widths)
    return entries * max(sizes) + len(rows) * sum(size**3 // 10 + 100 for size in sizes)
