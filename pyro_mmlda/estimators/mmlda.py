"""The three topic models: their options, and the little that only one of them can do."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import torch
from torch import nn

from pyro_mmlda.data import processes
from pyro_mmlda.data.covariates import Covariates
from pyro_mmlda.data.label_codes import encode_labels, usable_labels
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.multimodal import MultimodalData, as_multimodal
from pyro_mmlda.data.sample import check_same_everywhere
from pyro_mmlda.data.structure import Concept
from pyro_mmlda.data.weights import WeightsOption
from pyro_mmlda.engines.gibbs import GibbsFitter
from pyro_mmlda.engines.variational import VariationalFitter
from pyro_mmlda.estimators.awaited import expecting_more, find_awaited, without
from pyro_mmlda.estimators.base import reads_fit
from pyro_mmlda.estimators.newcomers import admit_columns, admit_modalities
from pyro_mmlda.estimators.topic_estimator import TopicEstimator
from pyro_mmlda.growth.controller import Growth
from pyro_mmlda.guides.deep import DeepGuide
from pyro_mmlda.mcmc.sampling import Draws, Sampling
from pyro_mmlda.models.deep import DeepModel
from pyro_mmlda.models.likelihoods import LikelihoodsOption
from pyro_mmlda.models.priors import Priors
from pyro_mmlda.runtime.isolation import in_turn, isolated, resolve_seed
from pyro_mmlda.svi.training import Training


class DeepMMLDA(TopicEstimator):
    """Multilayered multimodal LDA with an amortized guide, fitted by SVI (Aoki et al.).

    Args:
        concepts: A dict of `Concept`s by name. An integer gives a flat model with that many
            categories: MLDA or, for one modality, LDA.
        n_topics: The number of topics that tie together the concepts without a parent. The default
            is the size of the largest of them, and no topics if there is only one.
        covariates: A `Covariates`, which names the entries of `X` that are not modalities.
        likelihoods: "mixture" (the default) or "product" for counts, "gaussian" or "blend" for real
            values, or a `Likelihood`. Give one for all modalities, or a dict by modality.
        encoders: A dict by modality of your own `nn.Module`s, in place of the built-in encoders.
        weights: How much each modality counts. "auto" balances them, a dict gives multipliers,
            `TokensPerRow` gives row lengths, and None takes the data as it is.
        priors: A `Priors`, with the concentrations of the priors.
        training: A `Training`, with the options of SVI.
        device: A PyTorch device. "auto" takes a GPU if there is one and the work is large.
        random_state: The seed. On a CPU, one integer always gives one result.

    Attributes:
        components_: For each modality, its features in each category.
        links_: For each concept with a parent, its categories under each of the parent's.
        category_sizes_: For each concept, the number of training rows in each category.
        start_: Each choice that the data made, and why.
        history_: A DataFrame with the loss in each epoch.

    >>> from pyro_mmlda.datasets import make_smart_house
    >>> house = make_smart_house(inputs=4)
    >>> mmlda = DeepMMLDA(house.concepts, n_topics=17, random_state=0).fit(house.X)
    >>> mmlda.predict_modality({"angles": house.X["angles"]}, "object_word").shape
    (446, 31)
    """

    model_class: ClassVar[type[DeepModel]] = DeepModel
    guide_class: ClassVar[type[DeepGuide]] = DeepGuide
    _replaceable = frozenset({"model_class", "guide_class"})

    def __init__(
        self,
        concepts: Mapping[str, Concept] | int,
        n_topics: int | None = None,
        *,
        covariates: Covariates | None = None,
        likelihoods: LikelihoodsOption = None,
        encoders: Mapping[str, nn.Module] | None = None,
        weights: WeightsOption = "auto",
        priors: Priors = Priors(),
        training: Training = Training(),
        device: str | torch.device = "auto",
        random_state: Any = None,
    ) -> None:
        self.concepts = concepts
        self.n_topics = n_topics
        self.covariates = covariates
        self.likelihoods = likelihoods
        self.encoders = encoders
        self.weights = weights
        self.priors = priors
        self.training = training
        self.device = device
        self.random_state = random_state

    @property
    def guide_(self) -> DeepGuide:
        """The fitted guide itself. `build` gives a copy that is ready for stock Pyro."""
        return self.modules_.guide

    @property
    @reads_fit
    def effects_(self) -> dict[Any, Array]:
        """For each covariate of prevalence, (columns, topics): the shift of the top level's logits.

        Those of content are under `(covariate, modality)`, as (columns, features).
        """
        self._check_fitted()
        return {
            name if modality is None else (name, modality): x.numpy(force=True).astype(float)
            for (name, modality), x in self.model_.effects_per_unit().items()
        }

    @property
    def covariate_columns_(self) -> dict[str, list[str]]:
        """For each covariate, the names of its columns, such as "donor=A" for a level."""
        self._check_fitted()
        return {name: encoding.names() for name, encoding in self.schema_.encodings.items()}

    @in_turn()
    @processes.together()
    def partial_fit(self, X: Any, y: Any = None, *, labels: Any = None) -> Self:
        """Learn from more rows, without the earlier ones. The first call is `fit`.

        The categories and topics keep their numbers. In `RSBMMLDA`, the topics and any "auto"
        categories grow in number as the rows call for it.

        Args:
            X: The new rows. A frame of counts may have new columns, and a modality that the
                concepts declare may come for the first time.
            y: Ignored.
            labels: As in `fit`.

        Returns:
            The estimator itself.

        >>> fit = DeepMMLDA(2, random_state=0).partial_fit([[9, 0], [8, 1], [0, 9], [1, 8]])
        >>> sorted(fit.partial_fit([[7, 0]]).category_sizes_["concept"].tolist())
        [2, 3]
        """
        if not hasattr(self, "modules_"):
            with expecting_more():
                return self.fit(X, labels=labels)
        for name, value in (parameters := self.get_params(deep=False)).items():
            if name not in ("training", "growth") and value != self.fitted_parameters_[name]:
                raise ValueError(f"partial_fit cannot follow a change of {name}. Call fit.")
        with isolated(resolve_seed([self.seed_, self.n_rows_]), self.device_), self._stoppable():
            given, new = as_multimodal(X), copy.copy(self)
            admit_columns(new, given)
            admit_modalities(new, given)
            check_same_everywhere(data := new._further_rows(given))
            new._learn_more(data, labels)
            new.n_rows_ += len(data)
            counted = {name: int(seen.sum()) for name, seen in data.observed.items()}
            new.n_observed_ = {m: n + counted.get(m, 0) for m, n in new.n_observed_.items()}
            new.row_totals_ = new._row_totals_with(given)
            added = new._count_categories(data, largest := new._largest(data))
            new.category_sizes_ = {
                c: added[c] + np.pad(n, (0, len(added[c]) - len(n)))
                for c, n in self.category_sizes_.items()
            }
            new.familiar_ = self.familiar_ and new._familiar_with(self.familiar_, data, largest)
            new.fitted_parameters_ = parameters
            self.__dict__ = new.__dict__
        return self

    @reads_fit
    def pareto_k(self, X: Any) -> Array:
        """Return an array that says, for each row of `X`, how far the guide is from its posterior.

        Below 0.5 it is close. Above 0.7 its draws miss part of the posterior, so use `to_arviz` or
        `nuts` where the row's uncertainty matters.

        >>> DeepMMLDA(2, random_state=0).fit([[9, 0], [0, 9]]).pareto_k([[7, 1]]).shape
        (1,)
        """
        return self._map(self._check(X), self.modules_.pareto_k)

    def _fitter(self) -> VariationalFitter:
        likelihoods, priors = (without(x, self.awaited_) for x in (self.likelihoods, self.priors))
        options = likelihoods, self.encoders or {}, priors, self.training
        growth = getattr(self, "growth", None)
        return VariationalFitter(self.model_class, self.guide_class, *options, growth)

    def _find_awaited(self, data: MultimodalData) -> list[str]:
        covariates = self.covariates.names() if isinstance(self.covariates, Covariates) else []
        return find_awaited(self.concepts, data, covariates, self.likelihoods)

    def _learn_more(self, data: MultimodalData, labels: Any) -> None:
        """Replace the engine, the history and the labels' counts by ones that know these rows."""
        fitter, rows, history = self._fitter(), self._batcher(data), self.history_
        known = {concept: record.values for concept, record in self.label_counts_.items()}
        codes = encode_labels(labels, data, self.structure_.members, known)
        codes = usable_labels(codes, data, self.structure_, known)
        if self.modules_.memory is not None:
            engine, records, self.label_counts_ = fitter.absorb(
                self.modules_, rows, codes, self.label_counts_
            )
        elif codes:
            raise ValueError(
                "This model learns from further rows by gradient steps, which cannot use labels "
                "(see docs/online.md). Leave them out, or pass all rows and labels to fit."
            )
        else:
            earlier = {name: self._rows_behind(name) for name in self.structure_.widths}
            engine, share = copy.deepcopy(self.modules_), len(data) / (self.n_rows_ + len(data))
            records = fitter.learn_more(engine, rows, earlier, share, history)
            # Only the latest call's epochs are kept, so that the model does not grow with calls.
            history = history[history["stage"] != "partial"] if len(history) else history
        self._hold(engine)
        if records:
            self.history_ = pd.concat([history, pd.DataFrame(records)], ignore_index=True)

    def _rows_behind(self, modality: str) -> tuple[Array, float]:
        sizes = [self.category_sizes_[owner] for owner in self.structure_.owners(modality)]
        rows = np.concatenate(sizes) / len(sizes)
        return self.weights_[modality] * rows, self.row_lengths_[modality]


class RSBMMLDA(DeepMMLDA):
    """Deep-mMLDA with recurrent stick-breaking topics, whose number it finds (Aoki et al.).

    Args:
        concepts: A dict of `Concept`s by name, or a number of categories for a flat model. Any
            number of categories may be "auto", to find that too.
        growth: A `Growth`, with the rule and the caps of the search.

    The other arguments, the methods and the attributes are those of `DeepMMLDA`. `n_topics_` and
    `n_categories_` have the numbers that were found, and `history_` has every decision.

    >>> from pyro_mmlda.datasets import make_smart_house
    >>> house = make_smart_house()
    >>> 16 <= RSBMMLDA(house.concepts, random_state=0).fit(house.X).n_topics_ <= 18
    True
    """

    def __init__(
        self,
        concepts: Mapping[str, Concept] | int | Literal["auto"],
        *,
        growth: Growth = Growth(),
        covariates: Covariates | None = None,
        likelihoods: LikelihoodsOption = None,
        encoders: Mapping[str, nn.Module] | None = None,
        weights: WeightsOption = "auto",
        priors: Priors = Priors(),
        training: Training = Training(),
        device: str | torch.device = "auto",
        random_state: Any = None,
    ) -> None:
        self.concepts = concepts
        self.growth = growth
        self.covariates = covariates
        self.likelihoods = likelihoods
        self.encoders = encoders
        self.weights = weights
        self.priors = priors
        self.training = training
        self.device = device
        self.random_state = random_state


class GibbsMMLDA(TopicEstimator):
    """The original mMLDA, fitted by exact Gibbs sampling on the CPU.

    Args:
        concepts: A dict of `Concept`s by name. An integer gives MLDA or, for one modality, LDA.
        n_topics: As in `DeepMMLDA`.
        likelihoods: "mixture" (the default) for counts or "gaussian" for real values. Give one for
            all modalities, or a dict by modality.
        weights: As in `DeepMMLDA`.
        priors: A `Priors`, with the concentrations of the Dirichlet priors.
        sampling: A `Sampling`. Unless it gives lengths, the chains run until they converge, or warn
            that they have not.
        random_state: The seed. On a CPU, one integer always gives one result.

    Predictions use the chain that fits best. Beside the attributes of `DeepMMLDA`, a fit has
    `draws_`, and `diagnostics_` to say whether the chains have converged.

    >>> from pyro_mmlda.datasets import load_digits
    >>> fit = GibbsMMLDA(10, sampling=Sampling(warmup=20, draws=20)).fit(load_digits().X)
    >>> fit.components_["top"].shape
    (10, 32)
    """

    def __init__(
        self,
        concepts: Mapping[str, Concept] | int,
        n_topics: int | None = None,
        *,
        likelihoods: Mapping[str, str] | str | None = None,
        weights: WeightsOption = "auto",
        priors: Priors = Priors(),
        sampling: Sampling = Sampling(),
        random_state: Any = None,
    ) -> None:
        self.concepts = concepts
        self.n_topics = n_topics
        self.likelihoods = likelihoods
        self.weights = weights
        self.priors = priors
        self.sampling = sampling
        self.random_state = random_state

    @property
    def draws_(self) -> Draws:
        """Every chain's psi, phi and normals, with categories and topics numbered alike in all."""
        return self.modules_.stored_draws()

    @property
    @reads_fit
    def diagnostics_(self) -> pd.DataFrame:
        """R-hat and the effective sample size of `draws_`, for each modality and the likelihood.

        95% of a quantity's entries reach `r_hat` and `low_ess`, and half of them reach `ess`.
        """
        self._check_fitted()
        return self.modules_.diagnostics()

    def _fitter(self) -> GibbsFitter:
        return GibbsFitter(self.priors, self.sampling, self.likelihoods)
