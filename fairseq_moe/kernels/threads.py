"""torch's threads on a CPU."""

from threading import Lock, Thread

import torch

_TURN = Lock()


def limit_this_thread(count: int) -> None:
    """Have a new thread's operations use `count` cores, and leave all other threads as they are."""
    with _TURN:
        default = torch.get_num_threads()
        torch.set_num_threads(count)
        # That also set the default of later threads, which only another thread can put back.
        other = Thread(target=torch.set_num_threads, args=(default,))
        other.start()
        other.join()
