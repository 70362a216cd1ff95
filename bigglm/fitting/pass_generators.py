"""Generators that yield the requests for one pass at a time, and ways to share their passes."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from bigglm.fitting.passes import PassRequest, PassResult

# Yields the requests for one pass, is sent one result for each, and returns a T.
type PassGenerator[T] = Generator[Sequence[PassRequest], Sequence[PassResult], T]


def run_generator[T](
    generator: PassGenerator[T], run_pass: Callable[[Sequence[PassRequest]], Sequence[PassResult]]
) -> T:
    """Run `generator` to its end, computing each of its passes with `run_pass`."""
    results: Any = None
    while True:
        try:
            with np.errstate(all="ignore"):
                requests = generator.send(results)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        results = run_pass(requests)


def combine_generators[T](generators: Sequence[PassGenerator[T]]) -> PassGenerator[list[T]]:
    """Advance `generators` in lockstep and in order, so that they share each pass."""
    values: dict[int, T] = {}
    results: dict[int, Any] = dict.fromkeys(range(len(generators)))
    while True:
        pending = {}
        for index, result in results.items():
            try:
                pending[index] = generators[index].send(result)
            except StopIteration as stop:
                values[index] = stop.value
        if not pending:
            return [values[index] for index in range(len(generators))]
        shared = iter((yield [request for requests in pending.values() for request in requests]))
        results = {index: [next(shared) for _ in requests] for index, requests in pending.items()}


def run_batches[T](
    generators: Sequence[PassGenerator[T]], batch_size: int
) -> PassGenerator[list[T]]:
    """Combine at most `batch_size` generators at a time, which bounds the memory of a pass."""
    values: list[T] = []
    batch_size = max(batch_size, 1)
    for start in range(0, len(generators), batch_size):
        values += yield from combine_generators(generators[start : start + batch_size])
    return values
