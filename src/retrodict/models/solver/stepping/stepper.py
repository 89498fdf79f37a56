"""The time stepper, as machine code: adaptive one-step methods with a step size for each lane, and dense output.

It is the same code for every system, whose functions it calls. A lane's numbers depend on no other lane, unless it is
tied to a leader. It then takes the leader's steps, so that differences between the two are derivatives of the computed
solution (internal numerical differentiation, Bock 1981).
"""

from functools import cache
from typing import NamedTuple

from retrodict.compiled.code import FLAG, MASK, WHOLES, Memory, Module, Value
from retrodict.compiled.elementary import bits, bits_of, from_bits
from retrodict.compiled.kernel import Block, Kernel, each_block
from retrodict.models.solver.stepping.doses import ENDS_CYCLE, Doses
from retrodict.models.solver.stepping.events import Events
from retrodict.models.solver.stepping.handover import Handover
from retrodict.models.solver.stepping.history import History
from retrodict.models.solver.stepping.readings import Readings
from retrodict.models.solver.stepping.records import (
    CHATTERS,
    GAVE_UP,
    PAUSED,
    RESTLESS,
    SOLVED,
    STIFF,
    UNDEFINED,
    recorded_status,
    write_records,
)
from retrodict.models.solver.stepping.rest import Rest
from retrodict.models.solver.stepping.scales import guess_sizes, mend_sizes
from retrodict.models.solver.stepping.schedule import SAME_TIME
from retrodict.models.solver.stepping.step import Step
from retrodict.models.solver.stepping.system_code import SECOND_INPUT, TIME
from retrodict.models.solver.stepping.tableaux import Tableau
from retrodict.models.solver.stepping.triggers import Triggers
from retrodict.models.solver.stepping.watchdog import Watchdog
from retrodict.models.solver.stepping.windows import Windows

_SAFETY, _LEAST_FACTOR = 0.9, 0.1  # Of a change of step.
_SHORTEST = 1e-150  # A step of no length, between two stops that coincide, is taken as this long.
_MAX_RESCALINGS = 8
_AT_CROSSING = 4e-15  # As a share of a step: a few times what a crossing is located to.
_OVER_WINDOW = 100.0  # The error of a step over a window, which cuts it to about a third.


class Needs(NamedTuple):
    """What a system asks of the stepper beyond plain steps. Only that is compiled."""

    watcher: type[Events | Windows] | None = None
    """For switches that depend on its state."""
    triggers: bool = False
    doses: bool = False
    history: bool = False
    rest: bool = False
    handover: bool = False
    """For an ODE that needs none of the others, whose states are their own."""


@cache
def stepper(tableau: Tableau, needs: Needs) -> Kernel:
    module = Module()
    Step.write_mend(module, holds_branches=needs.watcher is Events)
    with each_block(module) as block:
        _Solve(block, tableau, needs).write()
    return Kernel(module)


class _Solve:
    """Each lane solves one job, which is a draw in one experiment. Time is counted from the lane's last stop."""

    def __init__(self, block: Block, tableau: Tableau, needs: Needs) -> None:
        self.block, self.code, self.step = block, (code := block.code), (step := Step(block, tableau))
        self.events = Events(step) if needs.watcher is Events else None
        self.windows = Windows(step) if needs.watcher is Windows else None
        self.triggers, self.doses = Triggers(step) if needs.triggers else None, Doses(step) if needs.doses else None
        self.history, self.rest = History(step) if needs.history else None, Rest(step) if needs.rest else None
        step.look_up = self.history.look_up if self.history else step.look_up
        step.time_runs = code.variable(1.0) if self.doses else None
        jobs = code.array("jobs", WHOLES) + block.number
        step.call("load", jobs)
        self.jobs = jobs[0]
        self.draws, self.solves = self.jobs // code.argument("num_solves"), self.jobs % code.argument("num_solves")
        self.readings, self.watchdog = Readings(step, self.draws, self.solves), Watchdog(step)
        self.live, self.status = code.variable(True, MASK), code.variable(SOLVED)
        self.stop_index, self.is_stale = code.variable(0, WHOLES), code.variable(True, FLAG)
        self.base, self.since, self.length, self.stop = (code.variable(0.0) for _ in range(4))
        self.last_error, self.num_rescalings = code.variable(0.0), code.variable(0.0)
        kept = [self.base, self.since, self.length, self.last_error, self.num_rescalings, self.stop_index]
        kept += [self.readings.index, *self.watchdog.variables]
        self.handover = Handover(step, self.jobs, kept) if needs.handover else None

    def write(self) -> None:
        code, step, is_first = self.code, self.step, self.code.variable(True, FLAG)
        with code.repeat() as again_if:
            chosen = self.live.value
            self._begin(is_first.value)
            if self.handover:
                with code.when(is_first.value):
                    self._take_over(self.handover)
            with code.repeat() as go_on_if:
                go_on_if(self.live.value & self.block.may_go_on())
                self._advance()
            status = self.status.value
            write_records(step, self.jobs, chosen, status, self.watchdog.num_steps.value)
            if self.handover:
                self.handover.save(chosen & (status.equals(STIFF) | status.equals(PAUSED)))
            is_first.value, self.num_rescalings.value = False, self.num_rescalings.value + 1.0
            may_repeat = chosen & status.equals(SOLVED) & (self.num_rescalings.value < _MAX_RESCALINGS)
            self.live.value = may_repeat & step.tied_mask(mend_sizes(step))
            again_if(self.live.value)

    def _begin(self, is_first: Value) -> None:
        code, step, start = self.code, self.step, self.step.real("start")
        self._first_state(step.state)
        for part in filter(None, [self.history, self.triggers, self.rest]):
            part.begin(start)  # type: ignore[attr-defined]
        if self.doses:
            self.doses.begin()
        self._jump(step.real("before_start"), start)
        if self.history:
            self.history.begin(start)
        self.base.value, self.since.value, self.last_error.value, self.is_stale.value = start, 0.0, 1.0, True
        row = self.draws * code.argument("stops_per_draw") + self.solves
        self.stop_index.value = row * code.argument("num_stops")
        self.watchdog.begin(start)
        self.readings.begin()
        self._aim()
        self._fire(self.live.value, start)
        self._measure(is_first=True)
        step.may_mend.value = False
        if self.events:
            self.events.hold(code.cast(True, MASK), start)
        step.refresh(start)
        self.length.value = step.tied(guess_sizes(step, is_first))
        if self.events:
            self.events.begin(self.length.value)
        if self.windows:
            self.windows.begin()

    def _take_over(self, handover: Handover) -> None:
        """Solves that were paused, or found stiff. A trial is solved whole, so that its steps can be counted."""
        status = recorded_status(self.step, self.jobs)
        lanes = status.equals(PAUSED) | status.equals(STIFF)
        with self.code.when(lanes.any() & self.code.argument("measures_ranges").equals(0)):
            handover.restore(lanes)
            self.watchdog.num_steps.update(status.equals(STIFF), 0.0)
            self.readings.look_up()
            self._aim()

    def _first_state(self, out: Memory) -> None:
        self.step.system[TIME] = self.step.real("start")
        self.step.call("first", out)

    def _unless_in_cycle(self, lanes: Value) -> Value:
        return lanes & ~self.doses.in_cycle.value if self.doses else lanes

    def _fire(self, lanes: Value, time: Value) -> None:
        """The jumps whose tests have become true."""
        if self.triggers:
            longest, chatters = self.triggers.fire(lanes, time, time - self.step.real("start"))
            self.length.value = self.length.value.at_most(-self.step.largest_of_tied(-longest))
            self._end(self.step.any_tied(chatters), CHATTERS)

    def _measure(self, is_first: bool = False) -> None:
        with self.code.when(self.code.argument("measures_ranges").differs(0)):
            self.step.widen_ranges(is_first)

    def _aim(self) -> None:
        """At the next stop. Rates are taken inside the interval by more than rounding, on this side of any switch."""
        base, step, stop = self.base.value, self.step, self.code.array("stops")[self.stop_index.value]
        self.stop.value = stop = self._unless_in_cycle(stop > self.readings.finish).choose(self.readings.finish, stop)
        size = abs(base).at_least(abs(stop.at_most(step.real("end")) if self.rest else stop))
        margin = (size * 1e-14).at_most((stop - base) * 0.5)
        step.earliest.value, step.latest.value = base + margin, stop - margin
        if self.doses and step.time_runs:
            in_cycle, time = self.doses.in_cycle.value, self.doses.cycle_time.value
            step.earliest.update(in_cycle, time)
            step.latest.update(in_cycle, time)
            step.time_runs.value = in_cycle.choose(0.0, 1.0)

    def _jump(self, since: Value, time: Value) -> None:
        step = self.step
        with self.code.when(self.code.argument("has_jumps").differs(0)):
            step.copy(step.state, step.system)
            step.set_time(time)
            step.system[SECOND_INPUT] = since
            step.call("jump", step.state)

    def _wanted_length(self) -> Value:
        longest = self.step.real("max_step")
        if self.rest:
            longest = (self.base.value + self.since.value < self.step.real("end")).choose(longest, float("inf"))
        if self.history:
            longest = longest.at_most(self.step.tied(self.history.longest_step()))
        return self.length.value.at_most(longest)

    def _advance(self) -> None:
        """One trial step in every lane."""
        code, step, live = self.code, self.step, self.live.value
        base, since, wanted = self.base.value, self.since.value, self._wanted_length()
        rest = self.stop.value - base - since
        arrives = step.tied_mask(wanted * 1.05 >= rest)
        length = arrives.choose(rest, wanted.at_most(rest)).at_least(_SHORTEST)
        with code.when(self.is_stale.value | (not step.tableau.is_explicit)):
            step.refresh(base + since)
        self.is_stale.value = False
        found = step.take(
            base, since, length, live if self.events or self.history else self._is_passed(arrives, length)
        )
        error = self._shared_error(found.error, length)
        accepted, is_undefined = live & (error <= 1.0), live & error.differs(error)
        proposed, kept = length * self._factor(error, accepted), length
        proposed = (accepted & arrives).choose(proposed.at_least(wanted), proposed)
        if self.events:
            share = self.events.locate(accepted, base, since, length)
            kept, arrives = length * share, arrives & (share >= 1.0)
            proposed = (share < 1.0).choose(proposed.at_most(wanted), proposed)
        if self.rest:
            arrives = self._has_rested(self.rest, accepted, arrives, base + since + kept)
        self._write_readings(accepted, arrives, length, kept)
        if self.history:
            self._end(step.any_tied(self.history.record(accepted, base + since, length)), GAVE_UP)
        step.commit(accepted)
        self._measure()
        self.watchdog.count_step(live)
        self.since.update(accepted, since + kept)
        self.length.update(live, proposed)
        if self.events:
            slides = self.events.switch(accepted, share, now := base + self.since.value, length)
            self.is_stale.value = (share < 1.0).any()
            if self.triggers:
                with code.when(crossed := self.events.has_crossed.value):
                    self._fire(crossed, now)
                    self.events.hold(crossed, now, but_released=True)
            self._end(step.any_tied(slides), GAVE_UP)
        self._watch_failure(live & ~accepted, is_undefined, since)
        with code.when(accepted & arrives):
            self._arrive(accepted & arrives)
        if found.stability is not None:
            self._watch_stiffness(accepted & ~arrives, found.stability, length)
        self._watch_progress()

    def _has_rested(self, rest: Rest, accepted: Value, arrives: Value, time: Value) -> Value:
        """The lanes that arrive at their stop. If that is the end of time, coming to rest is the only way."""
        is_last = self._unless_in_cycle(self.stop.value >= self.step.real("never"))
        rests, is_restless = rest.judge(accepted, is_last & (time > self.step.real("end")), time)
        rests = self.step.tied_mask(rests)
        self._end(self.step.tied_mask(is_restless | (is_last & accepted & arrives)) & ~rests, RESTLESS)
        return arrives | rests

    def _shared_error(self, error: Value, length: Value) -> Value:
        """The one by which tied lanes are judged."""
        if self.windows:
            lanes = self.live.value & (error <= 1.0)
            is_over = self.windows.is_stepped_over(lanes, self.base.value, self.since.value, length)
            error = is_over.choose(_OVER_WINDOW, error)
        if self.events:  # They may be on different branches.
            is_undefined = self.step.any_tied(error.differs(error))
            error = is_undefined.choose(float("nan"), self.step.largest_of_tied(error))
        return self.step.tied(error)

    def _factor(self, error: Value, accepted: Value) -> Value:
        """error^(-3/16), by shifts of its bits, which are nearly its logarithm.

        An explicit method also heeds the last error (Gustafsson 1991), which steadies it at the edge of stability.
        """
        size = (error < 1e12).choose(error, 1e12).at_least(1e-12)
        log_error = bits(size) - bits_of(1.0)
        exponent = bits_of(_SAFETY) - (log_error >> 3) - (log_error >> 4)
        if self.step.tableau.is_explicit:
            exponent = exponent + ((bits(self.last_error.value) - bits_of(1.0)) >> 5)
            self.last_error.update(accepted, size.at_least(1e-3))
        return from_bits(exponent).at_least(_LEAST_FACTOR).at_most(self.step.real("most_factor"))

    def _end(self, lanes: Value, status: Value | int) -> None:
        lanes = lanes & self.live.value
        self.status.update(lanes, status)
        self.live.value = self.live.value & ~lanes

    def _arrive(self, arrived: Value) -> None:
        before, stop = self.base.value, self.stop.value
        is_last = self._unless_in_cycle(stop >= self.readings.finish)
        self._end(self.step.tied_mask(arrived & is_last), SOLVED)
        arrived = arrived & self.live.value
        with self.code.when(arrived):
            self.base.update(arrived, stop)
            self.since.update(arrived, 0.0)
            if self.doses:
                before = self.doses.in_cycle.value.choose(float("inf"), before)
                self._dose(self.doses, arrived & ~is_last)
            self._jump(before, self.base.value)
            self.stop_index.update(arrived & ~is_last, self.stop_index.value + 1)
            self._aim()
            self._fire(arrived, self.base.value)
            if self.events:
                self.events.hold(arrived, self.base.value)
            self.is_stale.value = True

    def _dose(self, doses: Doses, lanes: Value) -> None:
        kind = doses.give(lanes, self.stop_index.value)
        doses.reset(kind, self.base.value, self.stop_index.value, lambda: self._first_state(self.step.new))
        with self.code.when(ends := kind.equals(float(ENDS_CYCLE))):
            again, is_restless = doses.turn(ends)
            self._end(is_restless, RESTLESS)
            self.stop_index.update(again, doses.first_stop.value)
            self.base.update(ends, doses.cycle_time.value)
            self.watchdog.turn_back(ends, doses.cycle_time.value)
            if self.triggers:
                self.triggers.forget(ends)

    def _is_passed(self, arrives: Value, length: Value) -> Value:
        """Whether the next reading lies within the step. One at its very end is left for after any jump there."""
        time = self.readings.time.value + abs(self.readings.time.value) * SAME_TIME
        is_before_stop = self._unless_in_cycle(time < self.stop.value)
        return is_before_stop & (arrives | (time - self.base.value < self.since.value + length))

    def _write_readings(self, accepted: Value, arrives: Value, length: Value, kept: Value) -> None:
        """Those in the part of the step that is `kept`. One at a crossing is left for after any jump there."""
        code, step = self.code, self.step
        kept = (kept < length).choose(kept - length * _AT_CROSSING, kept) if self.triggers else kept
        with code.repeat() as go_on_if:
            go_on_if(due := accepted & self._is_passed(arrives, kept))
            time = self.readings.time.value
            step.interpolate(((time - self.base.value - self.since.value) / length).at_most(1.0).at_least(0.0), length)
            step.set_time(time.at_most(self.base.value + self.since.value + length) if self.rest else time)
            self.readings.write(due)

    def _watch_failure(self, rejected: Value, is_undefined: Value, since: Value) -> None:
        with self.code.when(is_undefined):
            self.step.may_mend.value, self.is_stale.value = self.step.may_mend.value | is_undefined, True
        is_too_short = self.length.value < (since * 1e-15).at_least(_SHORTEST)
        with self.code.when(is_lost := rejected & (is_too_short | self.watchdog.stays_undefined(is_undefined))):
            self._end(self.step.tied_mask(is_lost), is_undefined.choose(UNDEFINED, GAVE_UP))

    def _watch_stiffness(self, stepped: Value, stability: Value, length: Value) -> None:
        """A stiff lane goes on if it will finish in fewer steps than the other method is worth."""
        is_far = self.readings.finish - self.base.value - self.since.value > length * self.step.real("patience")
        is_far = is_far | self.doses.in_cycle.value if self.doses else is_far
        with self.code.when(is_stiff := self.watchdog.is_stiff(stepped, stability) & is_far):
            self._end(self.step.tied_mask(is_stiff), STIFF)

    def _watch_progress(self) -> None:
        step, watchdog, since = self.step, self.watchdog, self.since.value
        with self.code.when(lanes := self.live.value & watchdog.ends_round()):
            goal = self.readings.time.value.at_most(self.stop.value)
            self._end(step.tied_mask(watchdog.gives_up(lanes, self.base.value + since, since, goal)), GAVE_UP)
            if step.tableau.is_explicit:
                self._end(step.tied_mask(lanes & (watchdog.num_steps.value > step.real("most_explicit"))), STIFF)
        if self.handover:
            with self.code.when(self.handover.should_pause(self.live.value)):
                self._end(self.live.value, PAUSED)
