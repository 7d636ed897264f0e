"""Times a peer's sampling, so that the rest of its step can be set against our update."""

import time


def time_calls(owner: object, method: str) -> list[float]:
    """Wraps an object's method, and returns a list that gets the seconds of each later call."""
    untimed = getattr(owner, method)
    seconds = []

    def timed(*args: object, **kwargs: object) -> object:
        start = time.perf_counter()
        result = untimed(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    setattr(owner, method, timed)
    return seconds
