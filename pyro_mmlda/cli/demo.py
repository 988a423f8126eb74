"""`pyro-mmlda demo`."""

import argparse

from pyro_mmlda import DeepMMLDA, MultimodalData, matched_accuracy
from pyro_mmlda.cli.interrupts import ctrl_c
from pyro_mmlda.datasets import make_smart_house

N_HELD_OUT = 46


def run(arguments: argparse.Namespace) -> None:
    house = make_smart_house()
    scenes = MultimodalData(house.X)
    seen, seen_labels = scenes[N_HELD_OUT:], house.labels[N_HELD_OUT:]
    print(f"Learning from {len(seen)} simulated scenes, without their labels.", flush=True)
    mmlda = DeepMMLDA(house.concepts, house.n_topics, random_state=0).fit(seen)
    ctrl_c.raise_if_pressed()

    print("\nconcept  categories  accuracy")
    for concept, size in mmlda.n_categories_.items():
        accuracy = matched_accuracy(seen_labels[concept], mmlda.predict(seen, concept))
        print(f"{concept:<8} {size:>10} {accuracy:>9.2f}")
    accuracy = matched_accuracy(seen_labels["topic"], mmlda.predict(seen))
    print(f"{'(topics)':<8} {mmlda.n_topics_:>10} {accuracy:>9.2f}")

    sensors = [name for name in house.X if not name.endswith("_word")]
    unseen, truth = scenes[:N_HELD_OUT].select(sensors), house.labels[:N_HELD_OUT]
    print(f"\nWords for a held-out scene, from {', '.join(sensors)} alone:")
    print(f"\nconcept  likeliest word  truth         right in all {N_HELD_OUT} held-out scenes")
    for concept in house.concepts:
        words = f"{concept}_word"
        guesses = house.X[words].columns[mmlda.predict_modality(unseen, words).argmax(1)]
        right = (guesses == truth[concept].to_numpy()).sum()
        print(f"{concept:<8} {guesses[0]:<15} {truth[concept].iloc[0]:<13} {right}")
