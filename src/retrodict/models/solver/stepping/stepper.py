"""The time stepper, as machine code: adaptive one-step methods with a step size for each lane, and dense output.

It is the same code for every system, whose functions it calls. A lane's numbers depend on no other lane, unless it is
tied to a leader. It then takes the leader's steps, so that differences between the two are derivatives of the computed
solution (internal numerical differentiation, Bock 1981).
"""

from functools import cache
from typing import NamedTuple

from retrodict.compiled.code import FLAG, MASK, REAL, REALS, WHOLE, WHOLES, Memory, Module, Value, dot
from retrodict.compiled.elementary import bits, bits_of, from_bits
from retrodict.compiled.host import WIDTH
from retrodict.compiled.kernel import Block, Kernel, each_block
from retrodict.models.solver.stepping.doses import ENDS_CYCLE, Doses
from retrodict.models.solver.stepping.events import Events
from retrodict.models.solver.stepping.history import History
from retrodict.models.solver.stepping.rest import Rest
from retrodict.models.solver.stepping.schedule import SAME_TIME
from retrodict.models.solver.stepping.step import Step
from retrodict.models.solver.stepping.system_code import SECOND_INPUT, TIME
from retrodict.models.solver.stepping.tableaux import Tableau
from retrodict.models.solver.stepping.triggers import Triggers
from retrodict.models.solver.stepping.windows import Windows

SOLVED, CHATTERS, RESTLESS, STIFF, UNDEFINED, GAVE_UP = range(6)
"""How a solve ends. It is undefined where the equations give no number, and given up where steps get too short.

From `STIFF` on, another method may do better.
"""
STATUS, NUM_STEPS, PEAKS = range(3)
"""The columns of a solve's record. From the last come the components' largest sizes, lows and highs."""

_SAFETY, _LEAST_FACTOR = 0.9, 0.1  # Of a change of step.
_MOST_UNDEFINED = 16  # Trials in a row that give no number. By then the step is lost in rounding.
_SHORTEST = 1e-150  # A step of no length, between two stops that coincide, is taken as this long.
_UNSTABLE, _STIFF_STEPS = 1.5, 6
"""An explicit step is limited by stability if it times the fastest rate exceeds the first; so many make it stiff."""
_STALLED_ROUNDS = 4  # A spike looks like a pole or like chatter, but only for a round or two.
_SMALL_START = 1e-3  # A component that starts at zero is held to this share of its guessed size, until it grows.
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
        self.timetable = self.draws * code.argument("own_readings")
        """Each lane's row in the tables of readings."""
        self.finish = code.array("finishes")[self.timetable * code.argument("num_solves") + self.solves]
        self.live, self.status = code.variable(True, MASK), code.variable(SOLVED)
        self.stop_index, self.reading = code.variable(0, WHOLES), code.variable(0, WHOLES)
        self.base, self.since, self.length, self.stop, self.reading_time = (code.variable(0.0) for _ in range(5))
        self.last_error, self.num_undefined, self.num_unstable = (code.variable(0.0) for _ in range(3))
        self.num_steps, self.num_stalls, self.mark = (code.variable(0.0) for _ in range(3))
        self.is_stale, self.countdown = code.variable(True, FLAG), code.variable(0, WHOLE)

    def write(self) -> None:
        code, attempt = self.code, self.code.variable(0, WHOLE)
        with code.repeat() as again_if:
            chosen = self.live.value
            self._begin(attempt.value.equals(0))
            with code.repeat() as go_on_if:
                go_on_if(self.live.value & self.block.may_go_on())
                self._advance()
            self._record(chosen)
            attempt.value = attempt.value + 1
            self.live.value = chosen & self.status.value.equals(SOLVED) & self._tied_mask(self._rescale())
            again_if(self.live.value & (attempt.value < _MAX_RESCALINGS))

    def _real(self, name: str) -> Value:
        return self.code.cast(self.code.argument(name, REAL), REALS)

    def _tied(self, value: Value) -> Value:
        """Each lane's leader's."""
        code, found = self.code, self.code.variable(value)
        with code.when(code.argument("tied") > 1):
            found.value = self.step.of_leader(value)
        return found.value

    def _tied_mask(self, mask: Value) -> Value:
        return self._tied(mask.choose(1.0, 0.0)) > 0.0

    def _begin(self, is_first: Value) -> None:
        code, step, start = self.code, self.step, self._real("start")
        self._first_state(step.state)
        for part in filter(None, [self.history, self.triggers, self.rest]):
            part.begin(start)  # type: ignore[attr-defined]
        if self.doses:
            self.doses.begin()
        self._jump(self._real("before_start"), start)
        if self.history:
            self.history.begin(start)
        self.base.value, self.mark.value, self.last_error.value = start, start, 1.0
        for counter in (self.since, self.num_undefined, self.num_unstable, self.num_steps, self.num_stalls):
            counter.value = 0.0
        self.countdown.value, self.is_stale.value = code.argument("round"), True
        self.stop_index.value = (self.draws * code.argument("stops_per_draw") + self.solves) * code.argument(
            "num_stops"
        )
        self.reading.value = code.array("first_times", WHOLE)[self.solves]
        self._next_reading()
        self._aim()
        self._fire(self.live.value, start)
        self._measure(is_first=True)
        step.may_mend.value = False
        if self.events:
            self.events.hold(code.cast(True, MASK), start)
        step.refresh(start)
        span, pace = self._real("span"), code.variable(0.0)
        for component in code.range(step.num_components):
            first, rate = step.largest(step.state, component), step.largest(step.slope, component)
            typical = code.cast(code.array("typical")[component], REALS)
            reach = (rate > 0.0).choose((rate * span).at_least(typical * 1e-20).at_most(typical), typical)
            guess = is_first.choose((first > 0.0).choose(first, reach * _SMALL_START), step.guesses[component])
            step.guesses[component], step.peaks[component] = guess, first
            pace.value = pace.value.at_least(rate / (first > 0.0).choose(first, reach))
        self.length.value = self._tied((0.05 / pace.value).at_most(span * 0.01).at_least(span * 1e-30))
        if self.events:
            self.events.begin(self.length.value)
        if self.windows:
            self.windows.begin()

    def _first_state(self, out: Memory) -> None:
        self.step.system[TIME] = self._real("start")
        self.step.call("first", out)

    def _next_reading(self) -> None:
        place = self.timetable * self.code.argument("num_times") + self.reading.value
        self.reading_time.value = self.code.array("times")[place]

    def _unless_in_cycle(self, lanes: Value) -> Value:
        return lanes & ~self.doses.in_cycle.value if self.doses else lanes

    def _fire(self, lanes: Value, time: Value) -> None:
        """The jumps whose tests have become true."""
        if self.triggers:
            longest, chatters = self.triggers.fire(lanes, time, time - self._real("start"))
            self.length.value = self.length.value.at_most(-self.step.largest_of_tied(-longest))
            self._end(self._any_tied(chatters), CHATTERS)

    def _any_tied(self, lanes: Value) -> Value:
        return self.step.largest_of_tied(lanes.choose(1.0, 0.0)) > 0.0

    def _measure(self, is_first: bool = False) -> None:
        with self.code.when(self.code.argument("measures_ranges").differs(0)):
            self.step.widen_ranges(is_first)

    def _aim(self) -> None:
        """At the next stop. Rates are taken inside the interval by more than rounding, on this side of any switch."""
        base, step, stop = self.base.value, self.step, self.code.array("stops")[self.stop_index.value]
        self.stop.value = stop = self._unless_in_cycle(stop > self.finish).choose(self.finish, stop)
        size = abs(base).at_least(abs(stop.at_most(self._real("end")) if self.rest else stop))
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
        longest = self._real("max_step")
        if self.rest:
            longest = (self.base.value + self.since.value < self._real("end")).choose(longest, float("inf"))
        if self.history:
            longest = longest.at_most(self._tied(self.history.longest_step()))
        return self.length.value.at_most(longest)

    def _advance(self) -> None:
        """One trial step in every lane."""
        code, step, live = self.code, self.step, self.live.value
        base, since, wanted = self.base.value, self.since.value, self._wanted_length()
        rest = self.stop.value - base - since
        arrives = self._tied_mask(wanted * 1.05 >= rest)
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
            self._end(self._any_tied(self.history.record(accepted, base + since, length)), GAVE_UP)
        step.commit(accepted)
        self._measure()
        self.num_steps.update(live, self.num_steps.value + 1.0)
        self.since.update(accepted, since + kept)
        self.length.update(live, proposed)
        if self.events:
            slides = self.events.switch(accepted, share, now := base + self.since.value, length)
            self.is_stale.value = (share < 1.0).any()
            if self.triggers:
                with code.when(crossed := self.events.has_crossed.value):
                    self._fire(crossed, now)
                    self.events.hold(crossed, now, but_released=True)
            self._end(self._any_tied(slides), GAVE_UP)
        self.num_undefined.value = is_undefined.choose(self.num_undefined.value + 1.0, 0.0)
        with code.when(is_undefined):
            step.may_mend.value, self.is_stale.value = step.may_mend.value | is_undefined, True
        is_lost = (self.length.value < since * 1e-15) | (self.length.value < _SHORTEST)
        is_lost = live & ~accepted & (is_lost | (self.num_undefined.value >= _MOST_UNDEFINED))
        with code.when(is_lost):
            self._end(self._tied_mask(is_lost), is_undefined.choose(UNDEFINED, GAVE_UP))
        with code.when(accepted & arrives):
            self._arrive(accepted & arrives)
        if found.stability is not None:
            self._watch_stiffness(accepted & ~arrives, found.stability, length)
        self._watch_progress()

    def _has_rested(self, rest: Rest, accepted: Value, arrives: Value, time: Value) -> Value:
        """The lanes that arrive at their stop. If that is the end of time, coming to rest is the only way."""
        is_last = self._unless_in_cycle(self.stop.value >= self._real("never"))
        rests, is_restless = rest.judge(accepted, is_last & (time > self._real("end")), time)
        rests = self._tied_mask(rests)
        self._end(self._tied_mask(is_restless | (is_last & accepted & arrives)) & ~rests, RESTLESS)
        return arrives | rests

    def _shared_error(self, error: Value, length: Value) -> Value:
        """The one by which tied lanes are judged."""
        if self.windows:
            lanes = self.live.value & (error <= 1.0)
            is_over = self.windows.is_stepped_over(lanes, self.base.value, self.since.value, length)
            error = is_over.choose(_OVER_WINDOW, error)
        if self.events:  # They may be on different branches.
            is_undefined = self.step.largest_of_tied(error.equals(error).choose(0.0, 1.0)) > 0.0
            error = is_undefined.choose(float("nan"), self.step.largest_of_tied(error))
        return self._tied(error)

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
        return from_bits(exponent).at_least(_LEAST_FACTOR).at_most(self._real("most_factor"))

    def _end(self, lanes: Value, status: Value | int) -> None:
        lanes = lanes & self.live.value
        self.status.update(lanes, status)
        self.live.value = self.live.value & ~lanes

    def _arrive(self, arrived: Value) -> None:
        before, stop = self.base.value, self.stop.value
        is_last = self._unless_in_cycle(stop >= self.finish)
        self._end(self._tied_mask(arrived & is_last), SOLVED)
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
            again, is_restless = doses.turn(ends, self._tied_mask)
            self._end(is_restless, RESTLESS)
            self.stop_index.update(again, doses.first_stop.value)
            for time in (self.base, self.mark):
                time.update(ends, doses.cycle_time.value)
            self.num_stalls.update(ends, 0.0)
            if self.triggers:
                self.triggers.forget(ends)

    def _is_passed(self, arrives: Value, length: Value) -> Value:
        """Whether the next reading lies within the step. One at its very end is left for after any jump there."""
        time = self.reading_time.value + abs(self.reading_time.value) * SAME_TIME
        is_before_stop = self._unless_in_cycle(time < self.stop.value)
        return is_before_stop & (arrives | (time - self.base.value < self.since.value + length))

    def _write_readings(self, accepted: Value, arrives: Value, length: Value, kept: Value) -> None:
        """Those in the part of the step that is `kept`. One at a crossing is left for after any jump there."""
        code, step = self.code, self.step
        kept = (kept < length).choose(kept - length * _AT_CROSSING, kept) if self.triggers else kept
        with code.repeat() as go_on_if:
            go_on_if(due := accepted & self._is_passed(arrives, kept))
            time = self.reading_time.value
            step.interpolate(((time - self.base.value - self.since.value) / length).at_most(1.0).at_least(0.0), length)
            step.set_time(time.at_most(self.base.value + self.since.value + length) if self.rest else time)
            step.call("read", step.system)
            flags = due.choose(1.0, 0.0)
            for lane in code.range(WIDTH):
                with code.when(flags[lane] > 0.0):
                    self._write_points(step.system.viewed_as(REAL) + lane, self.draws[lane], self.reading.value[lane])
            self.reading.update(due, self.reading.value + 1)
            self._next_reading()

    def _write_points(self, buffer: Memory, draw: Value, reading: Value) -> None:
        """Those of one lane at one time, each a weighted sum over the buffer."""
        code, starts, width = self.code, self.code.array("first_points", WHOLE), self.code.argument("stencil_width")
        answers, own = code.array("answers") + draw * code.argument("num_points"), draw * code.argument("own_stencils")
        index, weight = code.array("index", WHOLE) + own, code.array("weight") + own
        slots = code.array("slots", WHOLE) + draw * code.argument("own_readings") * code.argument("num_points")
        for point in code.range(starts[reading + 1], starts[reading]):
            total, first = code.variable(0.0, REAL), point * width
            for entry in code.range(first + width, first):
                total.value = dot([weight[entry]], [buffer[index[entry] * WIDTH]], total.value)
            answers[slots[point]] = total.value

    def _watch_stiffness(self, stepped: Value, stability: Value, length: Value) -> None:
        """Hairer and Wanner's test. A lane goes on if it will finish in fewer steps than the other method is worth."""
        count = self.num_unstable.value
        self.num_unstable.update(stepped, (stability > _UNSTABLE).choose(count + 1.0, (count - 0.5).at_least(0.0)))
        is_far = self.finish - self.base.value - self.since.value > length * self._real("patience")
        is_far = is_far | self.doses.in_cycle.value if self.doses else is_far
        with self.code.when(is_stiff := stepped & (self.num_unstable.value >= _STIFF_STEPS) & is_far):
            self._end(self._tied_mask(is_stiff), STIFF)

    def _watch_progress(self) -> None:
        """After each round of steps: a lane stalls if at that pace the next reading or stop is out of reach."""
        self.countdown.value = self.countdown.value - 1
        with self.code.when(self.countdown.value.equals(0)):
            self.countdown.value, now = self.code.argument("round"), self.base.value + self.since.value
            gain, left = now - self.mark.value, self.reading_time.value.at_most(self.stop.value) - now
            is_slow = left.at_most(self._real("span") * (1 / 16)) > gain * self._real("max_rounds")
            is_stalled = is_slow & (gain < self.since.value * 0.05)
            self.num_stalls.value, self.mark.value = is_stalled.choose(self.num_stalls.value + 1.0, 0.0), now
            is_over = (self.num_stalls.value >= _STALLED_ROUNDS) | (self.num_steps.value > self._real("max_steps"))
            self._end(self._tied_mask(is_over), GAVE_UP)
            if self.step.tableau.is_explicit:
                self._end(self._tied_mask(self.num_steps.value > self._real("most_explicit")), STIFF)

    def _rescale(self) -> Value:
        """The lanes in which a component stayed far smaller than was guessed. Its guess is mended."""
        code, step = self.code, self.step
        largest, is_small = code.variable(0.0), code.variable(False, MASK)
        for component in code.range(step.num_components):
            largest.value = largest.value.at_least(step.peaks[component])
        for component in code.range(step.num_components):
            peak, guess = step.peaks[component], step.guesses[component]
            floor = guess * code.array("floors")[component]
            # What is left when the equations cancel to rounding has no size of its own.
            is_real = (peak > largest.value * 1e-13) | (peak > floor * self._real("absolute") * 1e-3)
            small = is_real & (peak > 0.0) & (peak < floor * self._real("rescale_below"))
            step.guesses[component], is_small.value = small.choose(peak, guess), is_small.value | small
        return is_small.value

    def _record(self, lanes: Value) -> None:
        code, step, flags = self.code, self.step, lanes.choose(1.0, 0.0)
        for lane in code.range(WIDTH):
            with code.when(flags[lane] > 0.0):
                record = code.array("records") + self.jobs[lane] * (step.num_components * 3 + PEAKS)
                record[STATUS], record[NUM_STEPS] = self.status.value[lane], self.num_steps.value[lane]
                for component in code.range(step.num_components):
                    for place, values in enumerate([step.peaks, step.lows, step.highs]):
                        column = step.num_components * place + component + PEAKS
                        record[column] = (values + component).viewed_as(REAL)[lane]
