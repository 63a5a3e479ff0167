"""Seeds as functions of where they are used, so that nothing random depends on what ran before."""

import hashlib


def derive_seed(*place: int | str) -> int:
    """A 32-bit seed for a place such as (seed, "view", step)."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, place)).encode(), digest_size=4).digest())
