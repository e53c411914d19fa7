"""20 Newsgroups, split by date, as text or as word counts scaled to unit length."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from experiments.data.files import read_tree
from experiments.data.sources import Source

SOURCE = Source(
    names=("20news-bydate.tar.gz", "20news-bydate.tgz", "20news-bydate.tar", "20news-bydate.zip"),
    folders=("20news-bydate", "20news_home"),
    urls=(
        "https://people.csail.mit.edu/jrennie/20Newsgroups/20news-bydate.tar.gz",
        "https://ndownloader.figshare.com/files/5975967",
    ),
    checksum="sha256:8f1b2514ca22a5ade8fbb9cfa5727df95fa587f4c87b786e15c759fa66d95610",
)
MESSAGES = {"train": 11_314, "test": 7_532}
GROUPS = 20


class Messages(NamedTuple):
    features: scipy.sparse.csr_matrix  # float32 (rows, words)
    labels: np.ndarray  # int32 (rows,), sorted: shuffle before splitting


class Texts(NamedTuple):
    texts: list[str]  # decoded as Latin-1, so a character is a byte
    groups: list[str]  # each message's, such as "sci.space"


def load_newsgroups(
    data_dir: Path | None = None, *, headers: bool = True, tfidf: bool = False
) -> tuple[Messages, Messages]:
    """The training and the test messages, over the words of the training messages.

    With ``tfidf``, a count c becomes 1 + log c, times the word's inverse frequency among the training messages.
    """
    vectoriser = TfidfVectorizer(dtype=np.float32, use_idf=tfidf, sublinear_tf=tfidf)
    train, test = load_texts(data_dir, headers=headers)

    def messages(features: scipy.sparse.csr_matrix, groups: list[str]) -> Messages:
        return Messages(features, np.unique(groups, return_inverse=True)[1].astype(np.int32))

    return messages(vectoriser.fit_transform(train.texts), train.groups), messages(
        vectoriser.transform(test.texts), test.groups
    )


def load_texts(data_dir: Path | None = None, *, headers: bool = True) -> tuple[Texts, Texts]:
    """The training and the test messages, as they were written."""
    trees: dict[Path, dict] = {}  # one archive holds both splits
    splits = []
    for split, count in MESSAGES.items():
        folder = f"20news-bydate-{split}"
        source = dataclasses.replace(SOURCE, names=(*SOURCE.names, folder))
        path = source.locate(data_dir)
        with source.reading(path):
            if path not in trees:
                trees[path] = read_tree(path)
            files = {name: text for name, text in trees[path].items() if name.parent.parent.name.lower() == folder}
            groups = [name.parent.name for name in files]
            if (len(files), found := len(set(groups))) != (count, GROUPS):
                raise ValueError(f"{folder} has {len(files)} messages in {found} groups, not {count} in {GROUPS}")
        texts = [content.decode("latin-1").replace("\r\n", "\n") for content in files.values()]
        if not headers:
            texts = [text.partition("\n\n")[2] for text in texts]
        splits.append(Texts(texts, groups))
    return splits[0], splits[1]
