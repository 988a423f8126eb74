"""A simulated smart house, in the shape of the experiment of Aoki, Minamisaka and Nagai.

Nothing here is drawn from a topic model. Sensors give continuous readings, which vary from scene
to scene and are then quantised, and words come from a listener who sometimes mishears.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.cluster.vq import vq

from pyro_mmlda.data.checks import positive_integer
from pyro_mmlda.data.matrices import Array
from pyro_mmlda.data.structure import Concept
from pyro_mmlda.datasets.dataset import Dataset

# An activity is a motion, with the objects, the place and the person that are usual for it.
ACTIVITIES = [
    ("drink", ["cup", "bottle"], "dining_room", "man"),
    ("eat", ["noodles", "cookie"], "dining_room", "child"),
    ("pour", ["teapot", "carton"], "dining_room", "woman"),
    ("shake", ["dressing"], "dining_room", "man"),
    ("cut", ["knife"], "kitchen", "man"),
    ("stir", ["ladle", "whisk"], "kitchen", "woman"),
    ("wash", ["sponge"], "kitchen", "man"),
    ("wrap", ["foil"], "kitchen", "woman"),
    ("read", ["book", "magazine"], "living_room", "woman"),
    ("throw", ["ball"], "living_room", "child"),
    ("hug", ["teddy", "cushion"], "living_room", "child"),
    ("sweep", ["broom", "mop"], "hall", "man"),
    ("spray", ["freshener"], "hall", "woman"),
    ("wear", ["hat", "scarf"], "hall", "child"),
    ("brush", ["toothbrush"], "bathroom", "child"),
    ("wipe", ["towel"], "bathroom", "man"),
    ("comb", ["hairbrush"], "bathroom", "woman"),
]
ROOM_CENTRES = {
    "dining_room": (2.5, 2.0),
    "kitchen": (2.0, 5.5),
    "living_room": (6.0, 2.0),
    "hall": (5.0, 5.0),
    "bathroom": (7.0, 6.5),
}
# How female each person looks to a face classifier (in logits), and how old (in decades).
LOOKS = {"man": (-1.5, 4.0), "woman": (1.5, 3.5), "child": (0.0, 1.0)}
FILLERS = ["the", "a", "this", "that", "now", "again"]
UNUSUAL_SHARE = 0.05
HEARD_SHARE = 0.6


def make_smart_house(n_scenes: int = 446, *, inputs: int = 9, random_state: int = 0) -> Dataset:
    """Simulate labelled scenes of people handling objects.

    The 17 activities are the topics, and any two of them differ in both motion and object.

    Args:
        n_scenes: The number of rows.
        inputs: The number of modalities. 9 gives four concepts: object (25 categories), motion
            (17), place (5) and person (3). 4 keeps the first two.
        random_state: The seed. Each builds another house, so take training and test rows from one
            call.

    Returns:
        A `Dataset` of counts.

    >>> list(make_smart_house(20, inputs=4).X)
    ['image', 'object_word', 'angles', 'motion_word']
    """
    if inputs not in (4, 9):
        raise ValueError(f"inputs must be 4 or 9, not {inputs!r}.")
    rng = np.random.default_rng(random_state)
    labels = _script_scenes(positive_integer("n_scenes", n_scenes), rng)
    gender, age = _classify_faces(labels["person"], rng)
    sensors = {
        "object": {"image": _photograph(labels["object"], rng)},
        "motion": {"angles": _track_joints(labels["motion"], rng)},
        "place": {"position": _locate(labels["place"], rng)},
        "person": {"gender": gender, "age": age},
    }
    X, concepts = {}, {}
    for name in list(sensors)[: 2 if inputs == 4 else 4]:
        modalities = sensors[name] | {f"{name}_word": _listen(labels[name], rng)}
        concepts[name] = Concept(len(labels[name].cat.categories), list(modalities))
        X.update(modalities)
    return Dataset(X, concepts, len(ACTIVITIES), labels[[*concepts, "topic"]])


def _script_scenes(n_scenes: int, rng: np.random.Generator) -> pd.DataFrame:
    """Choose what happens in each scene: mostly an activity as usual, now and then not."""
    repertoire = pd.DataFrame(ACTIVITIES, columns=["motion", "object", "place", "person"])
    repertoire = repertoire.assign(topic=repertoire["motion"]).explode("object").astype("category")
    scenes = repertoire.iloc[rng.permutation(n_scenes) % len(repertoire)].reset_index(drop=True)
    for concept in ("object", "motion", "place", "person"):
        unusual = rng.random(n_scenes) < UNUSUAL_SHARE
        scenes.loc[unusual, concept] = rng.choice(scenes[concept].cat.categories, unusual.sum())
    return scenes


def _photograph(objects: pd.Series, rng: np.random.Generator) -> pd.DataFrame:
    """Patch descriptors of an object's parts, under changing light and among clutter."""
    n_parts, n_patches, n_dims = 6, 60, 8
    parts = _lookalikes(len(objects.cat.categories), (n_parts, n_dims), 0.55, rng)
    shape = (len(objects), n_patches)
    patches = parts[objects.cat.codes.to_numpy()[:, None], rng.integers(n_parts, size=shape)]
    patches += rng.normal(0, 0.3, (len(objects), 1, n_dims)) + rng.normal(0, 0.7, patches.shape)
    clutter = rng.random(shape) < rng.uniform(0.1, 0.6, (len(objects), 1))
    patches[clutter] = rng.normal(0, 1.3, (clutter.sum(), n_dims))
    return _quantise(patches, rng.normal(0, 1.1, (200, n_dims)))


def _track_joints(motions: pd.Series, rng: np.random.Generator) -> pd.DataFrame:
    """Joint angles that swing about a posture, in a style that changes with each performance."""
    n_frames, n_joints = 40, 6
    gestures = _lookalikes(len(motions.cat.categories), (3, n_joints), 0.55, rng)
    performed = gestures[motions.cat.codes] + rng.normal(0, 0.3, (len(motions), 3, n_joints))
    phase = rng.uniform(0, 2 * np.pi, (len(motions), n_frames))
    angles = np.stack([np.ones_like(phase), np.sin(phase), np.cos(phase)], axis=-1) @ performed
    angles += rng.normal(0, 0.6, angles.shape)
    return _quantise(angles, rng.normal(0, 1.3, (70, n_joints)))


def _locate(places: pd.Series, rng: np.random.Generator) -> pd.DataFrame:
    """Range-finder positions near one spot of a room, on a floor of 8 x 8 cells."""
    spots = rng.normal([ROOM_CENTRES[place] for place in places], 0.8)
    positions = rng.normal(spots[:, None], 1.0, (len(places), 15, 2))
    return _quantise(positions, np.indices((8, 8)).reshape(2, -1).T + 0.5)


def _classify_faces(people: pd.Series, rng: np.random.Generator) -> list[pd.DataFrame]:
    """Votes on gender and on age over ten frames, whose errors are alike within a scene."""
    impressions = rng.normal([LOOKS[person] for person in people], 0.9)
    frames = rng.normal(impressions[:, None], 1.0, (len(people), 10, 2))
    gender = _tally((frames[..., 0] > 0).astype(int), ["male", "female"])
    age = _tally(frames[..., 1].clip(0, 6).astype(int), [f"{10 * n}s" for n in range(7)])
    return [gender, age]


def _listen(truth: pd.Series, rng: np.random.Generator) -> pd.DataFrame:
    """Three words a scene, each the right name or else any name or filler."""
    vocabulary = [*truth.cat.categories, *FILLERS]
    shape = (len(truth), 3)
    heard = rng.random(shape) < HEARD_SHARE * rng.uniform(0, 1, (len(truth), 1)) ** 0.5
    names = truth.cat.codes.to_numpy()[:, None]
    return _tally(np.where(heard, names, rng.integers(len(vocabulary), size=shape)), vocabulary)


def _lookalikes(
    count: int, shape: tuple[int, int], spread: float, rng: np.random.Generator
) -> Array:
    """Prototypes in families of about three, whose members are easily confused."""
    families = rng.normal(size=(count // 3, *shape))
    return rng.normal(families[rng.permutation(count) % len(families)], spread)


def _quantise(readings: Array, codebook: Array) -> pd.DataFrame:
    codes, _ = vq(readings.reshape(-1, readings.shape[-1]), codebook)
    return _tally(codes.reshape(readings.shape[:2]), range(len(codebook)))


def _tally(codes: Array, features: Sequence[str | int]) -> pd.DataFrame:
    counts = np.zeros((len(codes), len(features)), dtype=np.int64)
    np.add.at(counts, (np.arange(len(codes))[:, None], codes), 1)
    return pd.DataFrame(counts, columns=features)
