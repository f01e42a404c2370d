"""Small made-up data sets."""

import numpy as np
from PIL import Image

CLASSES = ["rest", "run", "walk"]


def waves(rng, labels, channels=3, length=32, noise=0.6):
    """Each class has its own frequency and its own level on each channel."""
    time = np.arange(length)[None, :, None]
    k = np.asarray(labels)[:, None, None]
    phase = rng.uniform(0, 6.3, (len(labels), 1, channels))
    level = np.cos(2.1 * k + np.arange(channels)) + 1
    signal = level + np.sin(0.25 * (k + 1) * time + phase)
    return (signal + noise * rng.normal(size=signal.shape)).astype("f4")


def write_site(path, seed, n=45, turned=False, shift=0, classes=(0, 1, 2), **changes):
    """`turned` flips the accelerometer; `shift` gives the same movements other labels."""
    rng = np.random.default_rng(seed)
    labels = np.resize(classes, n)
    arrays = {
        "acc": waves(rng, labels) * (-1 if turned else 1),
        "gyro": waves(rng, labels, channels=2, noise=1.5),
        "label": np.array(CLASSES)[(labels + shift) % 3],
    } | changes
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})


def write_signals(root, sites=4, odd=None, **options):
    """Sites s0, s1, ...; `odd` holds options for every second one."""
    for index in range(sites):
        write_site(root / f"s{index}.npz", index, **options | (odd or {} if index % 2 else {}))
    return root


def hums(path, seed, n=90, tones=(0.3, 0.6, 0.9)):
    """Mostly noise, with gravity along x and a faint tone on y. A turn about x changes little."""
    rng, labels = np.random.default_rng(seed), np.arange(n) % 3
    acc = rng.normal([3, 0, 0], 1, (n, 64, 3))
    angles = np.array(tones)[labels, None] * np.arange(64) + rng.uniform(0, 6.3, (n, 1))
    acc[..., 1] += 1.2 * np.sin(angles) * (np.array(tones)[labels, None] > 0)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, acc=acc.astype("f4"), label=np.array(CLASSES)[labels])
    return acc.astype("f4")


def picture(rng, label, side=24):
    pixels = rng.integers(0, 90, (side, side, 3))
    pixels[..., label] += 140
    return Image.fromarray(pixels.astype("u1"))


def write_images(root, sites=None, n=8):
    rng = np.random.default_rng(0)
    for site, classes in (sites or {"a": [0, 1], "b": [1, 2], "c": [0, 2]}).items():
        for label in classes:
            folder = root / site / ["red", "green", "blue"][label]
            folder.mkdir(parents=True)
            for index in range(n):
                picture(rng, label).save(folder / f"{index}.png")
    return root
