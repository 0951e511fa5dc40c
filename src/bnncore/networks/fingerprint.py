"""The digests by which a saved posterior knows its model's arrays."""

import hashlib

from bnncore.backend import backend_of
from bnncore.errors import InvalidValueError
from bnncore.networks.tap import Tap

_RANDOM_STATE = "/seed_generator_state"  # Keras does not save it, and inference does not read it


def fingerprint(tap: Tap) -> tuple[tuple[str, str], ...]:
    """The name of each parameter and buffer, with its shape, its dtype and a digest."""
    hosts = ((name, backend_of(x).to_host(x)) for name, x in tap.state().items())
    return tuple(
        (name, f"{x.shape} {x.dtype} {hashlib.sha256(x.tobytes()).hexdigest()[:16]}")
        for name, x in hosts
    )


def require_fingerprint(tap: Tap, saved: dict[str, str]) -> None:
    """Refuse a model whose arrays are not the `saved` ones."""
    found = dict(fingerprint(tap))
    for name in (own for own in saved | found if not own.endswith(_RANDOM_STATE)):
        if saved.get(name) != found.get(name):
            raise InvalidValueError(
                f"The model does not match the posterior: {name!r} is "
                f"{found.get(name, 'missing')}, "
                f"but was {saved.get(name, 'missing')} (shape, dtype, digest). Load the "
                "weights that the posterior was fitted at, into a model of the same dtype and "
                "wrappers. A buffer must match even if it is not in the state dict."
            )
