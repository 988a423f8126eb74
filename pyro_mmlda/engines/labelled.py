"""What keeps SVI, whose objective has no labels, from undoing them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from pyro_mmlda.guides.deep import DeepGuide
from pyro_mmlda.start.memberships import Start

_FIXED_PRECISION = 4.0


@torch.no_grad()
def fix_trust(guide: DeepGuide, start: Start) -> None:
    """Make the votes whose trust is fixed so precise that upper levels decide only close calls."""
    for evidence in _of_fixed_trust(guide, start):
        evidence.trust[-1, 1] = math.log(_FIXED_PRECISION)  # The bias of the usual precision.


@contextmanager
def holding_labelled(guide: DeepGuide, start: Start) -> Iterator[None]:
    """Within it, training changes neither a fixed trust nor how a labelled parent classifies."""
    parents = [guide.parents[concept] for concept in start.labels if concept in guide.parents]
    held = nn.ParameterList(x for parent in parents for x in (parent.votes, parent.means))
    for evidence in _of_fixed_trust(guide, start):
        held += [*evidence.parameters(), *guide.amounts.parameters()]
    held.requires_grad_(False)
    try:
        yield
    finally:
        held.requires_grad_(True)


def _of_fixed_trust(guide: DeepGuide, start: Start) -> list[Any]:
    fixed = (c for c in start.labels if start.choices[c]["trust"].value == "fixed")
    return [guide.concepts[concept] for concept in fixed if concept in guide.concepts]
