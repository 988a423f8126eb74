"""How a modality's features follow from category proportions."""

import copy
from collections.abc import Iterable, Mapping
from typing import TypeAlias, get_args

from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.schema import Kind
from pyro_mmlda.models.likelihoods.base import Likelihood
from pyro_mmlda.models.likelihoods.counts import Mixture, Product
from pyro_mmlda.models.likelihoods.reals import Blend, Gaussian

LikelihoodsOption: TypeAlias = Mapping[str, str | Likelihood] | str | Likelihood | None

BUILT_IN = {"mixture": Mixture, "product": Product, "gaussian": Gaussian, "blend": Blend}


def resolve_likelihoods(option: LikelihoodsOption, names: Iterable[str]) -> dict[str, Likelihood]:
    """A new likelihood for each modality, not yet set up. The user's own are copied."""
    names = list(names)
    chosen = (
        dict.fromkeys(names, option) if isinstance(option, str | Likelihood) else dict(option or {})
    )
    for name, choice in chosen.items():
        check_name("modality in likelihoods", name, names)
        if not isinstance(choice, Likelihood):
            check_name("likelihood (or give a Likelihood instance)", choice, BUILT_IN)
        else:
            check_name(f"kind of the likelihood of {name!r}", choice.kind, get_args(Kind))
            if getattr(choice, "modality", name) != name:
                raise ValueError(
                    f"The likelihood of {name!r} has its own attribute `modality`, which the "
                    f"estimator would overwrite with {name!r}. Rename that attribute."
                )
    choices = {name: chosen.get(name, "mixture") for name in names}
    return {
        name: BUILT_IN[choice]() if isinstance(choice, str) else copy.deepcopy(choice)
        for name, choice in choices.items()
    }
