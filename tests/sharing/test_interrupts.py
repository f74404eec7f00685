"""Ctrl-C at any point of an op."""

import os
import signal
import sys
from itertools import count
from unittest import mock

import pytest

import tastore
from tests.faults.arrays import miniature
from tests.faults.injection import intercepted
from tests.faults.ops import OPS, Trials
from tests.faults.processes import alive, isolated


def interrupt(action, position):
    """Raise KeyboardInterrupt at one of the points where Python looks for signals.

    Those are on entering a Python function and on leaving a C one. Return how many were passed,
    and the exception: a notebook keeps it, and with it every frame's variables.
    """
    points = count()

    def on_event(frame, event, argument):
        # shutil.rmtree itself closes a descriptor twice if it is interrupted just after closing it.
        is_point = event == "call" or (event == "c_return" and argument is not os.close)
        if is_point and next(points) == position:
            raise KeyboardInterrupt

    def swallow(unraisable):  # As Python does, if it strikes inside a finalizer.
        if unraisable.exc_type is not KeyboardInterrupt:
            strays.append(unraisable.exc_value)

    strays, kept = [], None
    with mock.patch.object(sys, "unraisablehook", swallow):
        try:
            sys.setprofile(on_event)
            action()
            sys.setprofile(None)
        except KeyboardInterrupt as error:
            kept = error
    assert not strays, strays
    return next(points), kept


def interrupt_throughout(name, forms, folder, samples):
    struck = 0
    with miniature():
        for turn, (form_name, form) in enumerate(forms):
            trials = Trials(form, OPS[name], folder / form_name)
            trials.reset()
            points, _ = interrupt(trials.run, None)
            stride = max(1, points * len(forms) // samples)
            for position in range(turn * stride // len(forms), points - 1, stride):
                alive()
                trials.reset()
                _, kept = interrupt(trials.run, position)
                try:
                    trials.check((trials.before, trials.after))
                except Exception as error:
                    raise AssertionError(f"{form_name}, point {position}: {error!r}") from kept
                struck += kept is not None
    return struck


@pytest.mark.parametrize("name", OPS)
def test_ctrl_c_leaves_the_array_whole_and_the_handle_usable(name, tmp_path, long, tally):
    forms = list(OPS[name].forms.items())
    if not long and len(forms) == 4:  # Slots, and one of the three forms that append, in turn.
        forms = [forms[0], forms[1 + list(OPS).index(name) % 3]]
    struck = isolated(interrupt_throughout, name, forms, tmp_path, 120 if long else 8)
    assert struck >= 6
    tally("interrupts", struck)


def extend_under_signals(form, path):
    ta, seen = form.create(path).write(0, form.value(0)), []

    def handler(*_):
        for handle in (ta, tastore.open(path, "r+")):
            seen.append(len(handle[:]))
            with pytest.raises(tastore.InvalidArgumentError, match="signal handler"):
                handle.flush()

    def signal_first(name, real, *args):
        signal.raise_signal(signal.SIGUSR1)
        return real(*args)

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with intercepted(signal_first, ["write_at"]):
            ta.extend([form.value(1), form.value(2)])
    finally:
        signal.signal(signal.SIGUSR1, previous)
    return set(seen), len(ta)


def test_a_signal_handler_may_read_but_not_write_in_the_middle_of_an_op(form, path):
    assert isolated(extend_under_signals, form, path) == ({1}, 3)
