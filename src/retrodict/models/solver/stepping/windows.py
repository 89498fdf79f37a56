"""On a mesh, a test that no cell is stepped over a window between two switches of its state, as machine code.

Events in every cell would be too many to locate. The error test sees one switch in a step, but not two that undo each
other between its stages, so such a step is rejected.
"""

from retrodict.compiled.code import MASK, REAL, Value
from retrodict.models.solver.stepping.step import Step

_SAME_SHARE = 1e-6  # Of a step. Switches nearer than this are one.


class Windows:
    def __init__(self, step: Step) -> None:
        self.step, self.code = step, step.code
        self.count, self.num_points = step.code.argument("num_switches"), step.code.argument("num_watched_points")
        self.sizes = step.switches
        """The largest size of each switching function so far."""
        self.samples = [self.sizes + self.count * (self.num_points * index + 1) for index in range(3)]

    @staticmethod
    def scratch_size(num_switches: int, num_points: int) -> int:
        return num_switches * (1 + 3 * num_points)

    def begin(self) -> None:
        for index in self.code.range(self.count):
            self.sizes[index] = 0.0

    def is_stepped_over(self, lanes: Value, base: Value, since: Value, length: Value) -> Value:
        code, step, found = self.code, self.step, self.code.variable(False, MASK)
        relative = code.argument("relative", REAL)
        # A dip's depth goes as the square of its width. Past a mere kink, a shallow one changes nothing.
        shallowest = code.argument("has_state_jump").differs(0).choose(relative, 1.0)
        with code.when(lanes):
            for node, sample in zip((0.0, 0.5, 1.0), self.samples, strict=True):
                step.interpolate(code.cast(node, length.kind), length)
                step.call_at("watch", base + (since + length * node), sample)
            for point in code.range(self.num_points):
                earliest, latest = code.variable(1.0), code.variable(0.0)
                for index in code.range(self.count):
                    first, middle, last = (sample[self.count * point + index] for sample in self.samples)
                    size = self.sizes[index].at_least((lanes & first.is_finite()).choose(abs(first), 0.0))
                    self.sizes[index], noise = size, size.at_least(abs(last)) * relative
                    flips = (first > 0.0) ^ (last > 0.0)
                    counts, share = flips & (abs(last - first) > noise), first / (first - last)
                    earliest.update(counts, earliest.value.at_most(share))
                    latest.update(counts, latest.value.at_least(share))
                    # The vertex of the parabola through the three, where one function may cross and come back.
                    slope = middle * 4.0 - first * 3.0 - last
                    place = slope / (middle * 8.0 - (first + last) * 4.0)
                    vertex = first + slope * place * 0.5
                    crosses, is_inside = (first > 0.0) ^ (vertex > 0.0), abs(place - 0.5) < 0.5
                    dips = crosses & is_inside & (abs(vertex) > noise * shallowest)
                    found.value = found.value | (dips & ~flips)
                found.value = found.value | (latest.value - earliest.value > _SAME_SHARE)
        return lanes & found.value
