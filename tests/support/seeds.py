"""Dealing a property test's seeds to the two event loops in turn, so that each seed runs once."""

import pytest

BACKENDS = ("asyncio", "trio")


def share(seeds, backend):
    """Return the seeds that this backend's copy of a test tries."""
    return seeds[BACKENDS.index(backend) :: 2]


def each_seed(seeds):
    """Return a mark that makes a test of each `seed`."""
    pairs = [(seed, backend) for backend in BACKENDS for seed in share(seeds, backend)]
    return pytest.mark.parametrize(("seed", "anyio_backend"), pairs)
