"""A translation task that needs no data: numbers in English and in German, which says the units first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

ENGLISH = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety""".split()
GERMAN = """null ein zwei drei vier fünf sechs sieben acht neun zehn elf zwölf dreizehn vierzehn fünfzehn
sechzehn siebzehn achtzehn neunzehn zwanzig dreißig vierzig fünfzig sechzig siebzig achtzig neunzig""".split()
WORDS = [
    "<pad>",
    "<s>",
    "</s>",
    *ENGLISH,
    "hundred",
    "thousand",
    *GERMAN,
    "hundert",
    "tausend",
    "und",
    "eins",
]
PAD, START, END = range(3)


def _spelled(number: int, names: list[str], hundred: str, thousand: str) -> list[str]:
    for size, word in ((1000, thousand), (100, hundred)):
        if number >= size:
            many, rest = (_spelled(part, names, hundred, thousand) for part in divmod(number, size))
            return [*many, word, *(rest if number % size else [])]
    if number < 20:
        return [names[number]]
    tens, units = names[18 + number // 10], names[number % 10]
    return [tens] if number % 10 == 0 else [units, "und", tens] if names is GERMAN else [tens, units]


def english(number: int) -> list[str]:
    return _spelled(number, ENGLISH, "hundred", "thousand")


def german(number: int) -> list[str]:
    *words, last = _spelled(number, GERMAN, "hundert", "tausend")
    return [*words, "eins" if last == "ein" else last]


def encoded(sentences: Sequence[list[str]]) -> Any:
    """Return a row of ids for each sentence, between a start and an end, padded to one length."""
    ids = np.full((len(sentences), max(map(len, sentences)) + 2), PAD, "int32")
    for row, words in zip(ids, sentences, strict=True):
        row[: len(words) + 2] = [START, *map(WORDS.index, words), END]
    return ids


def decoded(ids: Any) -> list[str]:
    return [WORDS[each] for each in ids if each > END]
