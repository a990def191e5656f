"""Run a function over items, in threads on this machine or on a Dask cluster. Results keep their order."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from ngm_onnx.corpus.sorting import cores
from ngm_onnx.errors import NgmError, install_command, refusing
from ngm_onnx.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")
Advance = Callable[[int], object]
"""Takes a number of tokens that are done. It raises if the work is no longer wanted."""

_TOKENS_AT_ONCE = 64_000_000
"""In all the shards that this machine has in hand, which bounds its memory however many cores it has."""
_CONNECT_SECONDS = 10


def in_threads(
    function: Callable[[Item, Advance], Result], items: Iterable[Item], shard_tokens: int
) -> list[Result]:
    """Tokenizing and sorting run outside Python's lock, and threads need no guard in the user's script."""
    at_once, stop = max(min(cores(), _TOKENS_AT_ONCE // shard_tokens), 1), threading.Event()
    futures: list[Future[Result]] = []
    running: set[Future[Result]] = set()

    def advance(tokens: int) -> None:
        if stop.is_set():
            raise CancelledError
        bar.update(tokens)

    def wait_for_one() -> None:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            running.remove(future)
            future.result()

    with progress("indexing", unit="tokens") as bar, ThreadPoolExecutor(at_once) as pool:
        try:
            for item in items:
                if len(running) == at_once:
                    wait_for_one()
                futures.append(pool.submit(function, item, advance))
                running.add(futures[-1])
            while running:
                wait_for_one()
        finally:
            stop.set()
    return [future.result() for future in futures]


def on_cluster(function: Callable[[Item], Result], items: Sequence[Item], address: str) -> list[Result]:
    """Dask runs an item again if its worker dies."""
    try:
        import distributed
    except ModuleNotFoundError as error:
        raise NgmError(f"--cluster needs the 'cluster' extra: run {install_command('cluster')}") from error
    with refusing(f"cannot reach a Dask scheduler at {address}"):
        client: Any = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    lost = (distributed.KilledWorker, CancelledError, distributed.comm.CommClosedError)
    with client, refusing(f"the cluster at {address} gave up", lost):
        if not client.nthreads():
            logging.getLogger(__name__).warning("waiting for a worker to join %s", address)
        futures, results = client.map(function, items, pure=False), {}
        finished = distributed.as_completed(futures, loop=client.loop)
        for future in progress("indexing", finished, total=len(futures)):
            results[future.key] = future.result()
        return [results[future.key] for future in futures]
