"""A machine on which time passes only as the workloads say, so that a test measures nothing."""

from benchlib.machine.waits import WaitMeter


class FakeMachine(WaitMeter):
    """It is both the clock and the meter of waits. `is_busy(now)` says when other work runs."""

    def __init__(self):
        self.now = self._waited_s = self._waited_at_start_s = 0.0
        self.is_busy = lambda now: False
        self.log = []  # the name of each call
        self._running, self._running_since = None, 0.0

    def clock(self):
        self.now += 1e-8
        return self.now

    def work(self, seconds, name=None, cold_s=0.0):
        """For `cold_s` after the work of another name, it takes three times as long."""
        if name != self._running:
            self._running, self._running_since = name, self.now
        if self.now - self._running_since < cold_s:
            seconds *= 3
        wait_s = seconds if self.is_busy(self.now) else 0.0
        self._waited_s += wait_s
        self.now += seconds + wait_s
        self.log.append(name)

    def start(self):
        self._waited_at_start_s = self._waited_s

    def waited_s(self):
        return self._waited_s - self._waited_at_start_s

    def active_threads(self):
        return 1
