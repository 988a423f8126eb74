"""The GCCA factor inside Deep-mMLDA."""

import numpy as np
import torch

from pyro_mmlda import DeepMMLDA, Training
from pyro_mmlda.cca import gcca_objective
from pyro_mmlda.datasets import make_smart_house
from pyro_mmlda.estimators.aligned import AlignedMMLDA


def test_the_factor_aligns_the_encoders_and_stays_out_of_predictions():
    house = make_smart_house(150, inputs=4)
    training = Training(max_epochs=30, pretraining_steps=0, early_stopping=False)
    agreement = {}
    for kind in (DeepMMLDA, AlignedMMLDA):
        fit = kind(house.concepts, 17, training=training, device="cpu", random_state=0).fit(house.X)
        with torch.no_grad():
            evidence = fit.guide_.evidence(fit.build(house.X)[2])
        agreement[kind] = gcca_objective([evidence[name].mean for name in house.concepts], 17)
    assert agreement[AlignedMMLDA] > agreement[DeepMMLDA] + 0.2
    first = {name: x[:1] for name, x in house.X.items()}
    np.testing.assert_allclose(fit.transform(first), fit.transform(house.X)[:1], atol=1e-5)
