"""What the start knows of a modality's categories."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_mmlda.kernels.normals import Normals

SMOOTHING = 0.1
"""The count added to every feature of a cluster."""


@dataclass(frozen=True)
class Categories:
    """A modality's clusters, from which likelihoods and encoders take their first parameters."""

    means: Tensor
    """(categories, features): each category's mean row."""
    sizes: Tensor
    """(categories,): the rows behind each mean, times the modality's weight."""
    variances: Tensor
    """(features,): about the mean of a row's category."""
    beta: float = 0.1
    """The prior count of each feature."""
    anchor: float = 0.0
    """The multiple of `sizes` that counts as prior observations of `means`."""
    normals: Normals | None = None
    """For real values, each category's normal, in units of `overall_scale` about `overall_mean`."""
    are_classes: bool = True
    """Whether each row is of one category."""

    @classmethod
    def blank(cls, n_categories: int, width: int, are_classes: bool = True) -> "Categories":
        """Only the shapes, for modules whose state is about to be loaded."""
        means, sizes = torch.ones(n_categories, width), torch.ones(n_categories)
        normals = Normals.of(torch.zeros(1, width), sizes[None])
        return cls(means, sizes, torch.ones(width), normals=normals, are_classes=are_classes)

    def counts(self) -> Tensor:
        return self.means * self.sizes[:, None]

    def frequencies(self) -> Tensor:
        """Each category's smoothed distribution over the features."""
        counts = self.counts() + SMOOTHING
        return counts / counts.sum(1, keepdim=True)

    def overall_mean(self) -> Tensor:
        return self.sizes @ self.means / self.sizes.sum()

    def overall_scale(self) -> Tensor:
        """Each feature's standard deviation, or 1 where it is constant."""
        centre = self.overall_mean()
        scale = (self.variances + self.sizes @ (self.means - centre) ** 2 / self.sizes.sum()).sqrt()
        return torch.where(scale > 1e-6 * centre.abs(), scale, 1.0)
