import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from pyro_mmlda import GCCA, Concept, DeepMMLDA, Training

OWN_WORDS = "The input is refused with a ValueError, which names the modality in its own words."
DEPARTURES = {
    "check_complex_data": OWN_WORDS,
    "check_dtype_object": OWN_WORDS,
    "check_estimators_empty_data_messages": OWN_WORDS,
    "check_fit2d_predict1d": OWN_WORDS,
    "check_n_features_in_after_fitting": OWN_WORDS,
    "check_positive_only_tag_during_fit": OWN_WORDS,
    "check_parameters_default_constructible": "Some defaults are frozen dataclasses.",
}
LDA = DeepMMLDA(2, training=Training(max_epochs=1, early_stopping=False), random_state=0)


@pytest.fixture(scope="module")
def frames(planted):
    return {name: x.rename(index="row {}".format) for name, x in planted.X.items()}


@pytest.fixture(scope="module")
def framed(deep, planted, frames):
    """Its concepts are as large as its topics, so that only names tell the levels apart."""
    return clone(deep(planted.concepts, 3).set_output(transform="pandas")).fit(frames)


@pytest.mark.filterwarnings("ignore")
def test_the_estimator_checks_pass_apart_from_known_departures():
    results = estimator_checks.check_estimator(LDA, expected_failed_checks=DEPARTURES, on_skip=None)
    assert "check_transformer_general" in {result["check_name"] for result in results}


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_global_output_transform_pandas,
    ],
)
def test_the_checks_of_names_and_output_pass(check):
    check("DeepMMLDA", LDA)


def test_each_level_is_a_frame_with_its_own_names_and_the_rows_labels(framed, frames):
    topics, categories = framed.transform(frames), framed.transform(frames, "c1")
    assert list(topics) == list(framed.get_feature_names_out()) == ["topic_0", "topic_1", "topic_2"]
    assert list(categories) == list(framed.get_feature_names_out(concept="c1"))
    assert list(categories) == ["c1_0", "c1_1", "c1_2"]
    assert categories.index.equals(frames["m0"].index)
    np.testing.assert_array_equal(framed.predict(frames, "c1"), categories.to_numpy().argmax(1))


def test_inverse_transform_goes_by_the_names_of_the_columns(framed, frames):
    theta = framed.transform(frames, "c1")
    expected = framed.inverse_transform(theta.to_numpy(), "m1", "c1")
    np.testing.assert_array_equal(framed.inverse_transform(theta.iloc[:, ::-1], "m1"), expected)
    with pytest.raises(ValueError, match="columns of another level"):
        framed.inverse_transform(theta, "m1", None)


def test_labels_are_predicted_under_the_global_setting(X):
    fit = clone(LDA).set_params(concepts={"thing": Concept(3, ["m0"])})
    fit.fit({"m0": X["m0"]}, labels=np.resize(["a", "b", "c"], 90))
    expected = fit.predict_label({"m0": X["m0"]})
    with config_context(transform_output="pandas"):
        np.testing.assert_array_equal(fit.predict_label({"m0": X["m0"]}), expected)
        assert isinstance(fit.transform({"m0": X["m0"]}), pd.DataFrame)
        assert type(fit.set_output(transform="default").transform({"m0": X["m0"]})) is np.ndarray


def test_a_pipeline_has_names_for_its_output():
    pipeline = make_pipeline(CountVectorizer(), clone(LDA)).fit(["cup mug", "ball toy"] * 3)
    assert list(pipeline.get_feature_names_out()) == ["concept_0", "concept_1"]


def test_cca_gives_a_frame_for_each_view(frames):
    gcca = GCCA(2).fit(frames)
    arrays, found = gcca.transform(frames), gcca.set_output(transform="pandas").transform(frames)
    for view, frame in frames.items():
        expected = pd.DataFrame(arrays[view], frame.index, ["component_0", "component_1"])
        pd.testing.assert_frame_equal(found[view], expected)


@pytest.mark.parametrize("estimator", [LDA, GCCA(2)], ids=["deep", "gcca"])
def test_names_need_a_fit_and_the_output_must_be_known(estimator):
    with pytest.raises(NotFittedError):
        estimator.get_feature_names_out()
    with pytest.raises(ValueError, match="Unknown output of transform: 'numpy'"):
        estimator.set_output(transform="numpy")
