"""torch's threads on a CPU."""

from collections.abc import Callable
from threading import Lock, Thread

import torch

_TURN = Lock()


def run_all(jobs: list[Callable[[], None]], cores_each: int, errors: list[BaseException]) -> None:
    """Each in its own thread. The first error is raised, and jobs should end once `errors` has one.

    Unlike an executor, this works after the main thread has ended.
    """

    def run(job: Callable[[], None]) -> None:
        try:
            _limit_this_thread(cores_each)
            job()
        except BaseException as error:
            errors.append(error)

    threads = [Thread(target=run, args=(job,)) for job in jobs]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException as error:  # Such as Ctrl-C.
        errors.append(error)
    if errors:
        raise errors[0]


def _limit_this_thread(count: int) -> None:
    """Have a new thread's operations use `count` cores, and leave all other threads as they are."""
    with _TURN:
        default = torch.get_num_threads()
        torch.set_num_threads(count)
        # That also set the default of later threads, which only another thread can put back.
        other = Thread(target=torch.set_num_threads, args=(default,))
        other.start()
        other.join()
