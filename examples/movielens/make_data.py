"""Make up ratings, and store them where tensorflow-datasets will find `movielens/1m-ratings`."""

import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

USERS = 50
MOVIES = 20
RATINGS = 4096
GENRES = ("Action", "Comedy", "Drama")


def write_archive(folder: Path) -> None:
    """Write the three tables as they lie in MovieLens 1M's unpacked archive."""
    chance = random.Random(0)
    users, movies = range(1, USERS + 1), range(1, MOVIES + 1)
    pairs = [(chance.choice(users), chance.choice(movies)) for _ in range(RATINGS)]
    tables = {
        "users": [(user, "FM"[user % 2], 25, user % 21, "00000") for user in users],
        "movies": [(movie, f"Movie {movie}", GENRES[movie % len(GENRES)]) for movie in movies],
        # The movie decides the rating, so that a model has something to learn.
        "ratings": [(user, movie, 1 + movie % 5, 970_000_000) for user, movie in pairs],
    }
    (folder / "ml-1m").mkdir()
    for name, rows in tables.items():
        lines = ["::".join(map(str, row)) + "\n" for row in rows]
        (folder / "ml-1m" / f"{name}.dat").write_text("".join(lines))


def prepare(archive: Path, data_dir: str) -> None:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    # Without these it would ask Google's bucket about the real data set, and then download it.
    offline = mock.patch.object(gcs_utils, "_is_gcs_disabled", True)
    ours = mock.patch.object(
        tfds.download.DownloadManager, "download_and_extract", return_value=archive
    )
    with offline, ours:
        tfds.builder("movielens/1m-ratings", data_dir=data_dir).download_and_prepare()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_archive(Path(scratch))
        prepare(Path(scratch), data_dir=sys.argv[1])
