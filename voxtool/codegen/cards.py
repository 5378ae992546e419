"""The kinds of card that C can be written for."""

from voxtool.core.errors import OptionError

CARDS = {
    75: (72, 64),
    80: (108, 163),
    86: (84, 99),
    87: (16, 163),
    89: (142, 99),
    90: (132, 227),
    100: (148, 227),
    103: (160, 227),
    110: (20, 227),
    120: (188, 99),
    121: (48, 99),
}
"""By architecture: the multiprocessors of a large card, which only steer the choice of tiles, and the KiB of
shared memory that a block may have."""


def check_architecture(architecture: int) -> None:
    """Refuse one that is not among the `CARDS`."""
    if architecture not in CARDS:
        raise OptionError(
            f"There is no architecture {architecture}.",
            f"Give a compute capability without its dot: {', '.join(map(str, CARDS))}.",
        )
