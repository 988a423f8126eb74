"""What every estimator has: nested parameters, an all-or-nothing fit, and saving."""

import copy
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any, Self, TypeVar, cast

import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from pyro_mmlda.data import processes
from pyro_mmlda.data.checks import check_name
from pyro_mmlda.data.multimodal import as_multimodal
from pyro_mmlda.data.sample import check_same_everywhere
from pyro_mmlda.estimators import storage
from pyro_mmlda.estimators.checkpoint import CheckpointFile
from pyro_mmlda.estimators.output import Transformer
from pyro_mmlda.estimators.placement import device_for_fit
from pyro_mmlda.runtime import interrupts
from pyro_mmlda.runtime.isolation import isolated, resolve_device, resolve_seed, without_autocast

Method = TypeVar("Method", bound=Callable[..., Any])


def reads_fit(method: Method) -> Method:
    """For a public method: it sees one fit throughout, whatever another thread does meanwhile.

    A fit never changes its attributes afterwards; `fit` and `partial_fit` replace them all at once.
    """

    @functools.wraps(method)
    def read(self: "Estimator", *arguments: Any, **options: Any) -> Any:
        steady = object.__new__(type(self))
        steady.__dict__ = self.__dict__
        with without_autocast():
            return method(steady, *arguments, **options)

    return cast(Method, read)


class Estimator(Transformer):
    """A fit is some plain attributes, named in `_facts`, and the tensors of `modules_`."""

    _facts: tuple[str, ...] = ("schema_", "seed_", "history_")
    _replaceable: frozenset[str] = frozenset()
    """The programs that a variant may name a class for."""
    seed_: int
    fitted_parameters_: dict[str, Any]
    """What is saved, since `set_params` may follow a fit."""
    history_: pd.DataFrame
    modules_: Any
    device_: torch.device
    checkpoint_: CheckpointFile | None
    """Present only during `fit`."""

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        labels: Any = None,
        validation: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Learn from `X`. If this fails, an earlier fit stays whole.

        Args:
            X: A dict from each modality's name to a matrix with a row for each sample, or a
                `MultimodalData`. A topic model also takes one bare matrix.
            y: Ignored, as in scikit-learn's unsupervised estimators.
            labels: For a topic model, a dict from concepts to a label for every row, with -1, None
                or NaN where it is unknown. If there is one concept, a bare array will do.
            validation: Further rows, whose loss decides when to stop and which epoch to keep.
                `GibbsMMLDA` refuses them.
            checkpoint: The path of a file from which the same call resumes a fit that was killed.
                It needs a fit by SVI and an integer `random_state`.

        Returns:
            The estimator itself.

        >>> from pyro_mmlda import DeepMMLDA
        >>> X = {"image": [[9, 0], [8, 1], [0, 9], [1, 8]], "word": [[3, 0]] * 2 + [[0, 3]] * 2}
        >>> DeepMMLDA(2, random_state=0).fit(X).category_sizes_["concept"].tolist()
        [2, 2]
        """
        fitted, by_svi = (
            self._blank(functools.partial(device_for_fit, X=X)),
            hasattr(self, "training"),
        )
        has_seed = isinstance(getattr(self, "random_state", None), Integral)
        if checkpoint is not None and not (by_svi and has_seed):
            raise ValueError("A checkpoint needs a fit by SVI, and an integer random_state.")
        if by_svi:
            fitted._join_processes(has_seed)
        fitted.checkpoint_ = None if checkpoint is None else CheckpointFile(checkpoint)
        with fitted._isolated(), processes.together(by_svi), fitted._stoppable():
            check_same_everywhere(data := as_multimodal(X))
            fitted._fit_labelled(data, labels, validation)
            del fitted.checkpoint_
            self.__dict__ = fitted.__dict__
        return self

    @reads_fit
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to one safetensors file at `path`, atomically. `load` opens it.

        >>> import tempfile
        >>> from pyro_mmlda import DeepMMLDA, load
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     DeepMMLDA(2).fit([[9, 0], [0, 9]]).save(f"{folder}/lda.safetensors")
        ...     load(f"{folder}/lda.safetensors").n_topics_
        2
        """
        self._check_fitted()
        description = {
            "class": type(self).__name__,
            "parameters": self.fitted_parameters_,
            "facts": {name: getattr(self, name) for name in self._facts},
        }
        storage.write(path, description, self.modules_.state_dict())

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the options as a dict. With `deep`, it has the nested ones too.

        >>> from pyro_mmlda import DeepMMLDA
        >>> DeepMMLDA(2).get_params()["training__early_stopping"]
        True
        """
        parameters = super().get_params(deep=False)
        return dict(_flatten(parameters)) if deep else parameters

    def set_params(self, **parameters: Any) -> Self:
        """Set options by keyword, and return the estimator. `__` leads to a nested option.

        >>> from pyro_mmlda import Concept, DeepMMLDA
        >>> mmlda = DeepMMLDA({"object": Concept(5, ["image"])})
        >>> mmlda.set_params(concepts__object__n_categories=8).concepts["object"].n_categories
        8
        """
        for key, value in sorted(parameters.items(), key=lambda item: item[0].count("__")):
            name, *path = key.split("__")
            check_name("parameter", name, self.get_params(deep=False))
            setattr(self, name, _replaced(getattr(self, name), path, value))
        return self

    def _fit_labelled(self, X: Any, labels: Any, validation: Any) -> None:
        if labels is not None:
            raise ValueError(f"{type(self).__name__} has no categories to label. Leave labels out.")
        self._fit(X, validation)

    def _fit(self, X: Any, validation: Any) -> None:
        raise NotImplementedError

    def _assemble(self) -> None:
        """Create `modules_` with the shapes that the facts imply, ready to load a state."""
        raise NotImplementedError

    def _check_fitted(self) -> None:
        # scikit-learn's own check takes a tenth of the time of transforming a row.
        if not hasattr(self, "modules_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _blank(self, place: Callable[[Mapping[str, Any]], Any] | None = None) -> Self:
        """An unfitted twin, with its seed and device chosen."""
        for name, parameter in inspect.signature(type(self)).parameters.items():
            group, given = type(parameter.default), getattr(self, name)
            if dataclasses.is_dataclass(group) and not isinstance(given, group):
                raise TypeError(f"{name} must be {group.__name__}(...), not {given!r}.")
        for name in {"model_class", "guide_class"} - self._replaceable:
            if hasattr(self, name):
                raise ValueError(f"{type(self).__name__} cannot use a {name}. Leave it out.")
        blank = copy.copy(self)
        blank.__dict__ = {name: v for name, v in vars(self).items() if not name.endswith("_")}
        blank.fitted_parameters_ = self.get_params(deep=False)
        blank.seed_ = resolve_seed(getattr(self, "random_state", 0))
        stated = getattr(self, "device", "cpu")
        blank.device_ = resolve_device(place(blank.fitted_parameters_) if place else stated)
        return blank

    def _join_processes(self, has_seed: bool) -> None:
        """Under `torchrun` all processes train one model, so they must agree on what it is."""
        processes.join(self.device_)
        seeds = processes.gather(self.seed_)
        self.seed_ = seeds[0]
        if has_seed and len(set(seeds)) > 1:
            raise ValueError("Every process must be given the same random_state, or none.")

    def _isolated(self) -> AbstractContextManager[None]:
        return isolated(self.seed_, self.device_)

    def _isolated_draws(self, random_state: Any = None) -> AbstractContextManager[None]:
        """For results that are meant to be random: they repeat only if the user gave a seed."""
        chosen = self.fitted_parameters_["random_state"] if random_state is None else random_state
        return isolated(resolve_seed(chosen), self.device_)

    def _stoppable(self) -> AbstractContextManager[None]:
        return interrupts.as_request()


def _parts(value: Any) -> Mapping[str, Any]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, BaseEstimator):
        return value.get_params(deep=False)
    return value if isinstance(value, Mapping) else {}


def _flatten(parts: Mapping[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    return [
        pair
        for name, part in parts.items()
        for pair in [(f"{prefix}{name}", part), *_flatten(_parts(part), f"{prefix}{name}__")]
    ]


def _replaced(whole: Any, path: list[str], value: Any) -> Any:
    """A copy with one nested part replaced, so that the caller's objects never change."""
    if not path:
        return value
    parts = dict(_parts(whole))
    check_name("nested parameter", path[0], parts)
    parts[path[0]] = _replaced(parts[path[0]], path[1:], value)
    return parts if isinstance(whole, Mapping) else type(whole)(**parts)
