"""The stages that lead from the start to a model and guide that are ready for joint training."""

from dataclasses import replace

import pyro
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from pyro_mmlda.data.batch import Batch
from pyro_mmlda.data.epochs import Epochs
from pyro_mmlda.guides.deep import DeepGuide
from pyro_mmlda.models import sites
from pyro_mmlda.models.base import Proportions
from pyro_mmlda.posterior.proportions import proportions_from
from pyro_mmlda.start.memberships import Start, link_frequencies
from pyro_mmlda.svi.loop import SVILoop
from pyro_mmlda.svi.training import Training

_TEACHING_STEPS = 200
_TEACHING_BATCH = 128


class _Lesson(nn.Module):
    """A model whose only term is an encoder's agreement with the start's clusters."""

    def __init__(self, modality: str, encoder: nn.Module, members: Tensor) -> None:
        super().__init__()
        self.modality, self.encoder, self.members = modality, encoder, members

    def forward(self, batch: Batch) -> None:
        log_shares = self.encoder(batch.values[self.modality]).log_softmax(-1)
        members = self.members[batch.rows]
        targets = 0.9 * members + 0.1 * members.mean(1, keepdim=True)
        with sites.rows_plate(batch):
            pyro.factor("agreement", (targets * log_shares).sum(-1))


def teach_encoder(modality: str, encoder: nn.Module, start: Start) -> None:
    """Bring a user's encoder to the start, where the built-in ones begin by construction."""
    sampled = replace(start.sample, data=start.sample.data.select([modality]))
    lesson = _Lesson(modality, encoder, start.members_of(modality).to(sampled.device))
    loop = SVILoop(lesson, lambda _: None, Training(progress=False))
    loop.run_steps(Epochs(sampled, _TEACHING_BATCH), _TEACHING_STEPS, "teaching")
    if loop.stopped:
        raise KeyboardInterrupt


def largest(guide: DeepGuide, start: Start) -> Proportions:
    """One-hot: the guide's largest topic and categories for each of the start's rows."""
    parts = [proportions_from(guide.model, guide, b) for b in start.sample.in_order(1024)]
    joined = {level: torch.cat([part[level].cpu() for part in parts]) for level in parts[0]}
    return {level: one_hot(x.argmax(1), x.shape[1]).float() for level, x in joined.items()}


def current_members(guide: DeepGuide, start: Start) -> dict[str, Tensor]:
    """`start.members` as the guide now sees them."""
    found = largest(guide, start)
    return {name: found[name] * members.sum(1, True) for name, members in start.members.items()}


def start_topics(guide: DeepGuide, topics: Tensor, members: dict[str, Tensor]) -> None:
    """Set the upper layer of a guide and its model to the (rows, topics) memberships `topics`."""
    assert guide.model.topics is not None
    logits = {name: link_frequencies(topics, found).log() for name, found in members.items()}
    corners = guide.model.topics.start_at({c: b - b.mean(1, True) for c, b in logits.items()})
    guide.add_topics(*corners.shape)
    assert guide.topics is not None
    guide.topics.votes.detach().copy_(torch.cat(list(logits.values()), 1).T)
    guide.topics.means.detach().copy_(corners)
