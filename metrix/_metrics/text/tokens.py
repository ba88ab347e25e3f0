"""Turns many texts into numbers at once, without the cost of a string for each word."""

import itertools
import string
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from metrix._util.typing import HostArray

# The characters at which `str.split` cuts. Their UTF-8 is read as a number, and listed by its size.
_SPACES = [x.encode() for x in map(chr, range(0x3001)) if x.isspace()]
_SPACE_CODES = {
    size: np.array(sorted(int.from_bytes(x, "little") for x in _SPACES if len(x) == size), "u8")
    for size in (1, 2, 3)
}
_IS_ALWAYS_ALONE = bytes(chr(byte) in set(string.punctuation) - set("'-.,") for byte in range(256))
_EIGHT_SPACES = np.frombuffer(b" " * 8, np.uint64)[0]
_SPARE_BITS = np.arange(64, -1, -8).astype(np.uint64)
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
# For fewer keys than this, a dict is quicker than array operations.
_FEWEST_KEYS = 200


class Tokens(NamedTuple):
    """A small number for each token of some texts, end to end, and each text's count of tokens."""

    ids: HostArray
    lengths: HostArray

    @classmethod
    def of_characters(cls, texts: Sequence[str]) -> Self:
        codes = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
        return cls(codes, np.array(list(map(len, texts))))

    @classmethod
    def of_lists(cls, texts: Iterable[Sequence[str]]) -> Self:
        words: list[str] = []
        lengths = []
        for text in texts:
            words += text
            lengths.append(len(text))
        return cls(_first_places(words), np.array(lengths))

    @classmethod
    def of_words(cls, texts: Sequence[str], *, as_13a: bool = False) -> Self:
        """The words that `str.split` gives, or the tokens of sacreBLEU's tokenizer "13a"."""
        texts = list(map(_unescaped, texts)) if as_13a else texts
        try:
            encoded = list(map(str.encode, texts))
        except UnicodeEncodeError:
            encoded = [text.encode(errors="surrogatepass") for text in texts]
        joined = b" ".join([b"", *encoded, b" " * 8])
        data = np.frombuffer(joined, np.uint8)
        is_space = _is_space(data)
        if as_13a:
            is_alone = _is_alone_in_13a(joined)
            is_cut = is_space | is_alone
            is_cut = is_cut[1:] | is_cut[:-1]
            starts, ends = (np.flatnonzero(is_cut & ~x) + 1 for x in (is_space[1:], is_space[:-1]))
        else:
            starts, ends = (np.flatnonzero(is_space[1:] != is_space[:-1]) + 1).reshape(-1, 2).T
        bounds = np.fromiter(map(len, [b"", *encoded]), np.int64).cumsum() + np.arange(
            len(texts) + 1
        )
        firsts = starts.searchsorted(bounds)
        ids = representatives(_hashes(data, starts, ends - starts))
        return cls(ids, firsts[1:] - firsts[:-1])

    def as_strings(self) -> list[str]:
        """Each text with one character for each token, which is what RapidFuzz reads fastest."""
        codes = np.insert(self.ids.astype("<u4") + 2, self.lengths.cumsum(), 1)
        whole: str = codes.view(f"<U{len(codes)}").item()
        return whole.split("\x01")[:-1]


def representatives(keys: HostArray) -> HostArray:
    """For each 64-bit key, the place of an equal one, which is the same for all that are equal.

    A hash table does this several times as fast as sorting. Keys that lose their slot to another
    one try again in a new table.
    """
    if len(keys) < _FEWEST_KEYS:
        return _first_places(keys.tolist())
    keys, bits = keys.view(np.uint64) * _GOLDEN_RATIO, len(keys).bit_length() + 1
    slots, table = (keys >> np.uint64(64 - bits)).view(np.int64), np.empty(1 << bits, np.int64)
    table[slots] = np.arange(len(keys))
    places = table[slots]
    lost = np.flatnonzero(keys[places] != keys)
    places[lost] = lost[representatives(keys[lost])]
    return places


def _first_places(items: Sequence[Hashable]) -> HostArray:
    places: dict[Hashable, int] = {}
    return np.fromiter(map(places.setdefault, items, itertools.count()), np.int64, len(items))


def _is_space(data: HostArray) -> HostArray:
    is_space: HostArray = data == ord(" ")
    # The other spaces are control characters, or begin with a byte of 0xC2 or more.
    rare = np.flatnonzero(~_within(data, " ", "\xc1"))
    following = _eight_from_each(data)[rare]
    for size, spaces in _SPACE_CODES.items():
        codes = following & np.uint64(256**size - 1)
        starts = rare[spaces.take(spaces.searchsorted(codes), mode="clip") == codes]
        is_space[starts[:, None] + np.arange(size)] = True
    return is_space


def _within(data: HostArray, first: str, last: str) -> HostArray:
    return data - np.uint8(ord(first)) <= ord(last) - ord(first)


def _eight_from_each(data: HostArray) -> HostArray:
    """For each byte, it and the next seven as one number. The numbers overlap in memory."""
    return np.ndarray(len(data) - 7, "<u8", data, strides=(1,))


def _unescaped(text: str) -> str:
    text = text.replace("<skipped>", "").replace("-\n", "").replace("&quot;", '"')
    return text.replace("&amp;", "&").replace("&lt;", "<").replace("&gt;", ">")


def _is_alone_in_13a(text: bytes) -> HostArray:
    """Which bytes are tokens by themselves.

    That is all ASCII punctuation but an apostrophe, a hyphen that follows no digit, and a full stop
    or comma between digits.
    """
    data = np.frombuffer(text, np.uint8)
    is_alone = np.frombuffer(text.translate(_IS_ALWAYS_ALONE), bool).copy()
    is_digit = _within(data, "0", "9")
    is_alone[1:] |= (data[1:] == ord("-")) & is_digit[:-1]
    stops = np.flatnonzero((data == ord(".")) | (data == ord(",")))
    # 13a's pattern consumes two characters at a time, so it skips every other stop in a run. One
    # that it skips stays joined to a following digit: "a..5" and "1...5" end in the token ".5".
    run_starts = np.maximum.accumulate(np.where(np.diff(stops, prepend=-1) > 1, stops, 0))
    is_passed_over = (stops - run_starts) % 2 != is_digit[run_starts - 1]
    is_alone[stops] = ~(is_passed_over & is_digit[stops + 1])
    return is_alone


def _hashes(data: HostArray, starts: HostArray, sizes: HostArray) -> HostArray:
    """64 bits for each word: its first eight bytes, plus a hash of any others."""
    blocks = _eight_from_each(data)

    def block(starts: HostArray, sizes: HostArray) -> HostArray:
        # The shift drops what follows the word, and pads with zeros. A word may contain NUL but
        # never a space, so after the XOR none of its own bytes looks like that padding.
        whole: HostArray = blocks[starts] ^ _EIGHT_SPACES
        return whole << _SPARE_BITS.take(sizes, mode="clip")

    hashes, long = block(starts, sizes), np.flatnonzero(sizes > 8)
    counts = (sizes[long] - 1) // 8
    words, firsts = long.repeat(counts), counts.cumsum() - counts
    offsets = (np.arange(len(words)) - firsts.repeat(counts) + 1) * 8
    others = block(starts[words] + offsets, sizes[words] - offsets)
    others = _scrambled(others + offsets.view(np.uint64) * _GOLDEN_RATIO)
    hashes[long] += np.add.reduceat(others, firsts)
    return hashes


def _scrambled(x: HostArray) -> HostArray:
    """SplitMix64's last step (Steele, Lea and Flood, 2014), in which each bit changes all."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return x
