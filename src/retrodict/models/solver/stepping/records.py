"""What the stepper records of each solve."""

from retrodict.compiled.code import REAL, Value
from retrodict.compiled.host import WIDTH
from retrodict.models.solver.stepping.step import Step

SOLVED, CHATTERS, RESTLESS, STIFF, UNDEFINED, GAVE_UP, PAUSED = range(7)
"""How a solve ends. It is undefined where the equations give no number, and given up where steps get too short.

From `STIFF` on, another method may do better. One that is paused goes on in another block.
"""
STATUS, NUM_STEPS, PEAKS = range(3)
"""The columns of a solve's record. From the last come the components' largest sizes, lows and highs."""


def write_records(step: Step, jobs: Value, lanes: Value, status: Value, num_steps: Value) -> None:
    code, flags = step.code, lanes.choose(1.0, 0.0)
    for lane in code.range(WIDTH):
        with code.when(flags[lane] > 0.0):
            record = code.array("records") + _row(step, jobs[lane])
            record[STATUS], record[NUM_STEPS] = status[lane], num_steps[lane]
            for component in code.range(step.num_components):
                for place, values in enumerate([step.peaks, step.lows, step.highs]):
                    column = step.num_components * place + component + PEAKS
                    record[column] = (values + component).viewed_as(REAL)[lane]


def recorded_status(step: Step, jobs: Value) -> Value:
    return step.code.array("records")[_row(step, jobs) + STATUS]


def _row(step: Step, job: Value) -> Value:
    return job * (step.num_components * 3 + PEAKS)
