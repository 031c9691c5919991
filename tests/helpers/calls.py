"""Counting Python's calls, in all threads."""

import sys
import threading
from itertools import count


def calls_per_image(make_epoch):
    """The profiler's `call` and `c_call` events for each image of a second epoch.

    `make_epoch()` must start its own threads, and return a function that runs an epoch and counts its images.
    """
    events, is_counting = count(), False

    def profile(frame, event, argument):
        if is_counting and event in ("call", "c_call"):
            next(events)

    threading.setprofile(profile)
    try:
        run_epoch = make_epoch()
        run_epoch()
        sys.setprofile(profile)
        is_counting = True
        images = run_epoch()
    finally:
        is_counting = False
        sys.setprofile(None)
        threading.setprofile(None)
    return next(events) / images
