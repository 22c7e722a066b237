"""What makes a run save a checkpoint: the schedule, and signals that ask it to stop."""

import signal
import threading
import time
from contextlib import ExitStack
from types import FrameType

from run.log import print_rank0

MIN_SECONDS_BETWEEN_SAVES = 300
MAX_SAVE_TIME_FRACTION = 0.04  # slow saves lengthen the interval, so that they take at most this share of the time
ASSUMED_WRITE_BYTES_PER_SECOND = 2e8  # until a save has been timed
CHECKPOINT_BYTES_PER_PARAMETER = 12  # an fp32 weight and AdamW's two moments


class SaveSchedule:
    """Every `save_every` steps or, if that is 0, by elapsed time."""

    def __init__(self, save_every: int, step: int, parameter_count: int) -> None:
        self.save_every = save_every
        self.last_save_step = step
        self.last_save_time = time.monotonic()
        self.save_seconds = CHECKPOINT_BYTES_PER_PARAMETER * parameter_count / ASSUMED_WRITE_BYTES_PER_SECOND

    def is_due(self, step: int) -> bool:
        """The result depends on this rank's clock."""
        if self.save_every:
            return step // self.save_every > self.last_save_step // self.save_every
        interval = max(MIN_SECONDS_BETWEEN_SAVES, self.save_seconds / MAX_SAVE_TIME_FRACTION)
        return time.monotonic() - self.last_save_time > interval

    def record_save(self, step: int, start_time: float) -> None:
        self.last_save_step = step
        self.last_save_time = time.monotonic()
        self.save_seconds = self.last_save_time - start_time


class StopRequest:
    """Records SIGINT, SIGTERM or SIGHUP, so that the run can finish its step and save before it exits."""

    def __init__(self) -> None:
        self.signal_number = 0

    def install_handlers(self, cleanup: ExitStack) -> None:
        """`cleanup` restores the previous handlers."""
        if threading.current_thread() is not threading.main_thread():  # only that thread may set handlers
            return
        signal_numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            signal_numbers.append(signal.SIGHUP)
        for signal_number in signal_numbers:
            previous_handler = signal.signal(signal_number, self.handle_signal)
            cleanup.callback(signal.signal, signal_number, previous_handler or signal.SIG_DFL)

    def handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self.signal_number = signal_number
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C interrupts at once
        print_rank0("\nstopping after this step, with a checkpoint")
