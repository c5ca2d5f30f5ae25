"""The loop of one round: the sides take turns, and disturbed turns are taken again."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from statistics import fmean

from benchlib.spec.failures import CaseFailed, Failure
from benchlib.timing.places import SideHandle
from benchlib.timing.plan import Plan
from benchlib.timing.side import Side, Turn

TurnCommand = Callable[[Side, int, int | None], Turn]

# Patience is the time that may be spent on retaking turns. An undisturbed turn shows that retaking
# can succeed, so it adds this many times its length to the patience.
_PATIENCE_FOR_UNDISTURBED_TURN = 12
# Patience is capped at this many times the plan's, in case the machine stays busy.
_MAX_SAVED_PATIENCE = 3


class SideFailed(Exception):
    """Ends a round. The failure becomes that case's result, and the other cases get new sides."""

    def __init__(self, case: int, failure: Failure) -> None:
        super().__init__(case, failure)
        self.case, self.failure = case, failure


@contextlib.contextmanager
def blaming(case: int) -> Iterator[None]:
    try:
        yield
    except CaseFailed as failed:
        raise SideFailed(case, failed.failure) from None


class TurnTaker:
    """Lets the sides of one group take their turns, round after round."""

    def __init__(
        self, plan: Plan, rng: random.Random, command: TurnCommand = Side.take_turn
    ) -> None:
        self._plan, self._rng, self._command = plan, rng, command
        self._patience_s = plan.patience_s  # the remaining time for retaking turns
        self._turns_s: list[float] = []  # the wall time of each turn that counts, in all rounds
        self._core: int | None = None  # the core on which the last turn ended

    def take_turns(self, sides: Mapping[int, SideHandle], number: int, least: int = 1) -> list[int]:
        """Take the turns of round `number`, and return the numbers of the discarded turns."""
        plan = self._plan
        inputs = plan.inputs.of_round(number) if plan.inputs else None
        calls, step = (inputs.calls, inputs.turns) if inputs else (0, 1)
        is_one_pass = plan.inputs is not None and plan.inputs.is_one_pass
        may_repeat = plan.inputs is None or plan.inputs.may_repeat

        retaken: list[int] = []
        counted = 0
        while True:
            attempts: dict[int, list[Turn]] = {}  # by the number of the turn
            while not attempts or (self._may_retake(attempts) and not is_one_pass):
                turn = counted + len(retaken) + len(attempts)
                # A cache would hold the inputs of the last attempt, so a retake uses the next ones.
                first_call = calls * (counted if may_repeat else turn)
                attempts[turn] = self._take_one_each(sides, first_call)
            best = min(attempts, key=lambda turn: _worst_wait(attempts[turn]))
            retaken += [turn for turn in attempts if turn != best]
            counted += 1
            self._turns_s.append(fmean(turn.wall_s for turn in attempts[best]))
            self._earn_patience(attempts[best])

            # The round ends when another step would take it further from its planned length. The
            # length is estimated from the turns of all rounds. Otherwise a slow call would cut its
            # own round short and get too much weight.
            is_due = is_one_pass or fmean(self._turns_s) * (counted + step / 2) >= plan.round_s
            if is_due and counted % step == 0 and counted >= least:
                return retaken

    def _may_retake(self, attempts: dict[int, list[Turn]]) -> bool:
        """Return whether to retake the last attempt, and if so, charge it to the patience."""
        last = attempts[max(attempts)]
        cost_s = sum(turn.wall_s for turn in last)
        if not _worst_wait(last) or cost_s > self._patience_s:
            return False
        self._patience_s -= cost_s
        return True

    def _earn_patience(self, turns: list[Turn]) -> None:
        factor = 1 if _worst_wait(turns) else _PATIENCE_FOR_UNDISTURBED_TURN
        earned_s = factor * sum(turn.wall_s for turn in turns)
        most_s = _MAX_SAVED_PATIENCE * self._plan.patience_s
        self._patience_s = min(self._patience_s + earned_s, most_s)

    def _take_one_each(self, sides: Mapping[int, SideHandle], first_call: int) -> list[Turn]:
        """Give each side one turn, in random order so that noise affects all variants equally."""
        turns = []
        for case in self._rng.sample(list(sides), len(sides)):
            with blaming(case):
                turns.append(sides[case].call(self._command, first_call, self._core))
            self._core = turns[-1].core
        return turns


def _worst_wait(turns: list[Turn]) -> float:
    return max(turn.wait_share for turn in turns)
