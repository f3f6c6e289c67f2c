"""Text as batches of word tokens."""

import dataclasses
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

# As many as a subword tokenizer has, however many words the text fills.
VOCABULARY = 32768
BATCH, LENGTH = 16, 128
# The demo sees far less than this, so the rest of a larger file is not read.
_MOST_CHARACTERS = 5_000_000


class TextError(Exception):
    """The file can't be trained on."""


@dataclasses.dataclass(frozen=True)
class Corpus:
    name: str
    tokens: np.ndarray

    def batches(self) -> Iterator[np.ndarray]:
        """Windows from random places, the same each time. Each has one more token, as a label."""
        windows = np.lib.stride_tricks.sliding_window_view(self.tokens, LENGTH + 1)
        rng = np.random.default_rng(0)
        while True:
            yield windows[rng.integers(len(windows), size=BATCH)]


def read_corpus(path: Path | None) -> Corpus:
    name = "the Python manual" if path is None else str(path)
    text = "\n".join(topics.values()) if path is None else _read(path)
    words = re.findall(r"\w+|\S", unicodedata.normalize("NFC", text))
    if not words:
        raise TextError(f"{name} is empty")
    if len(words) <= LENGTH:
        raise TextError(
            f"{name} is too short: it has {len(words)} tokens, and {LENGTH + 1} are needed"
        )
    common = Counter(words).most_common(VOCABULARY - 1)
    number = {word: rank for rank, (word, _) in enumerate(common, 1)}
    return Corpus(name, np.array([number.get(word, 0) for word in words], np.int32))


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(_MOST_CHARACTERS)
    except OSError as error:
        raise TextError(f"can't read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise TextError(f"{path} is not UTF-8 text: save it as UTF-8") from error
