"""Choose the prompts that eval_fraction holds out. A prompt is identified by its key, a uint64 hash of its text."""

import numpy as np


def select_by_hash(prompt_keys: np.ndarray, fraction: float) -> np.ndarray:
    """Return the keys in the lowest `fraction` of the hash range, or the smallest key if there are none.

    No seed is involved, and adding prompts never moves a training prompt into the result.
    """
    threshold = max(int(fraction * 2**64), int(prompt_keys.min()))
    return np.unique(prompt_keys[prompt_keys <= np.uint64(threshold)])


def select_by_permutation(prompt_keys: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return the keys that releases 0.2.0 and 0.3.0 held out. Their stored runs and models depend on this rule."""
    shuffled_keys = np.random.default_rng(seed).permutation(np.unique(prompt_keys))
    count = max(round(fraction * len(shuffled_keys)), 1)
    return shuffled_keys[:count]


def encode_keys(prompt_keys: np.ndarray) -> list[str]:
    """Hexadecimal strings, because many JSON readers round 64-bit integers."""
    return [f"{key:016x}" for key in np.unique(prompt_keys).tolist()]


def decode_keys(encoded_keys: list[str]) -> np.ndarray:
    return np.array([int(key, 16) for key in encoded_keys], np.uint64)
