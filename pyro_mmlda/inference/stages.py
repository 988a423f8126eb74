"""The stages that lead from the start to a model and guide that are ready for joint training."""

from dataclasses import replace

import pyro
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from pyro_mmlda.data.batch import Batch, Batcher
from pyro_mmlda.data.epochs import Epochs
from pyro_mmlda.guides.deep import TOPIC_INPUT_SCALE, DeepGuide
from pyro_mmlda.inference.clustering import cluster
from pyro_mmlda.inference.posterior import proportions_from
from pyro_mmlda.inference.start import Start, category_views, link_frequencies
from pyro_mmlda.inference.svi import SVILoop
from pyro_mmlda.inference.training import Training
from pyro_mmlda.models import sites
from pyro_mmlda.models.deep import DeepModel

_TEACHING_STEPS = 200
_TEACHING_BATCH = 128
_FIRST_TOPIC_SHARPNESS = 0.7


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
    sampled = _sampled(start)
    sampled = replace(sampled, data=sampled.data.select([modality]))
    lesson = _Lesson(modality, encoder, start.members_of(modality).to(sampled.device))
    loop = SVILoop(lesson, lambda _: None, Training(progress=False))
    loop.run_steps(Epochs(sampled, _TEACHING_BATCH), _TEACHING_STEPS, "teaching")
    if loop.stopped:
        raise KeyboardInterrupt


def current_members(model: DeepModel, guide: DeepGuide, start: Start) -> dict[str, Tensor]:
    """The categories that the guide now gives the start's rows, in the form of `start.members`."""
    parts = [proportions_from(model, guide, batch) for batch in _sampled(start).in_order(1024)]
    return {
        concept: one_hot(torch.cat([part[concept] for part in parts]).argmax(1).cpu(), m.shape[1])
        * m.sum(1, keepdim=True)
        for concept, m in start.members.items()
    }


@torch.no_grad()
def start_topics(model: DeepModel, guide: DeepGuide, members: dict[str, Tensor]) -> None:
    """Cluster the rows by their categories, and set the upper layer to those clusters."""
    assert model.topics is not None and guide.topics is not None
    topics = cluster(category_views(members), model.topics.n_topics)
    votes = []
    for concept, categories in members.items():
        logits = link_frequencies(topics, categories).log()
        model.topics.links[concept].logits.copy_(logits - logits.mean(1, keepdim=True))
        votes.append(logits - logits.mean(0))
    guide.topics.start_as(torch.cat(votes, 1).T * _FIRST_TOPIC_SHARPNESS / TOPIC_INPUT_SCALE)


def _sampled(start: Start) -> Batcher:
    batcher = start.batcher
    if len(start.batch) == len(batcher):
        return batcher
    return replace(batcher, data=batcher.data[start.batch.rows.numpy()])
