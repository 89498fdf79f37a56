"""A semi-discrete system on one mesh, compiled and joined to the time stepper."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from retrodict.compiled.expressions import declared_arguments
from retrodict.compiled.host import WIDTH
from retrodict.compiled.kernel import Arguments, Kernel, Threads
from retrodict.language.arrays import Floats
from retrodict.language.tree import walk
from retrodict.models.solver.shared import costs
from retrodict.models.solver.shared.stages import Wiring
from retrodict.models.solver.stepping.doses import Doses
from retrodict.models.solver.stepping.events import Events
from retrodict.models.solver.stepping.history import History
from retrodict.models.solver.stepping.jacobian import BandLu, SparseLu
from retrodict.models.solver.stepping.records import PAUSED, STATUS
from retrodict.models.solver.stepping.step import NUM_PER_COMPONENT, NUM_VECTORS
from retrodict.models.solver.stepping.stepper import Needs, stepper
from retrodict.models.solver.stepping.system_code import SystemCode, stencil_width
from retrodict.models.solver.stepping.tableaux import RODAS5P, TSIT5, Tableau
from retrodict.models.solver.stepping.triggers import Triggers
from retrodict.models.solver.stepping.windows import Windows

_LARGEST_MATRIX = 6_000_000  # Entries, each as wide as the lanes. With eight it takes 0.4 GB in each thread.
_LEAST_TO_PAUSE = 16  # Blocks. With fewer, another call costs more than their idle lanes do.


class _Linked(NamedTuple):
    kernel: Kernel
    arguments: Arguments
    work_size: int


class Attempt(NamedTuple):
    """One method at one tolerance, lacking only the draws."""

    method: Tableau
    kernel: Kernel
    arguments: Arguments
    system: Arguments
    work_size: int
    seconds: float
    """For a block."""
    can_pause: bool

    def run(self, jobs: np.ndarray, numbers: Floats, outputs: Mapping[str, Floats], threads: Threads) -> None:
        """`jobs` are (group, tied lane). `outputs` are the tables that the stepper writes."""
        system = self.system.given({"numbers": numbers, "num_numbers": numbers.shape[1]})
        arguments = self.arguments.given({"system": system, **outputs})
        while len(jobs):
            filled = jobs
            if num_spare := -len(jobs) % (WIDTH // jobs.shape[1]):
                filled = np.concatenate([jobs, jobs[[-1] * num_spare]])
            num_blocks = filled.size // WIDTH
            may_pause = self.can_pause and num_blocks >= _LEAST_TO_PAUSE
            own = arguments.given({"jobs": filled, "may_pause": may_pause})
            self.kernel.run(own, num_blocks, self.work_size, self.seconds, threads)
            if not may_pause:
                break
            jobs = jobs[outputs["records"][jobs[:, 0], STATUS] == PAUSED]


class Integrator:
    """The implicit method is compiled only when a solve needs it."""

    def __init__(
        self, code: SystemCode, wiring: Wiring, num_extras: int, settings: Mapping[str, Any], rests: bool
    ) -> None:
        """`settings` are those of the stepper's arguments that are the same in every call. With `rests`, it runs on."""
        self.code, self.wiring, self._settings = code, wiring, settings
        self._shared, self._end = code.arguments(wiring, num_extras)
        self._shared |= declared_arguments(code.prior)
        self._watcher = (Events if code.held else Windows) if code.watched else None
        if self._watcher:
            num_points = sum(wiring.num_points[stage] for stage in code.watched)
            self._shared |= {"switches_at": self._end, "num_switches": code.num_switches}
            self._shared["num_watched_points"] = num_points
            self._end += self._watcher.scratch_size(code.num_switches, num_points)
        count = {role: len(code.system.variables.get(role, ())) for role in ("were", "dosed", "delays")}
        self.needs = Needs(self._watcher, count["were"] > 0, count["dosed"] > 0, count["delays"] > 0, rests)
        self.needs = self.needs._replace(handover=not (any(self.needs) or code.form.axes))
        scratches = {
            "triggers": self.needs.triggers and Triggers.scratch_size(wiring.size, count["were"]),
            "cycle": self.needs.doses and Doses.scratch_size(wiring.size),
            "history": self.needs.history and History.scratch_size(count["delays"]),
            "anchor": rests and wiring.size,
        }
        for name, size in scratches.items():
            self._shared[f"{name}_at"], self._end = self._end, self._end + size
        self._shared |= {"num_tested": code.num_tested, "delayed_components": code.system.delayed_components}
        self._linked: dict[Tableau, _Linked] = {}

    @cached_property
    def _linear(self) -> SparseLu | BandLu:
        return (not self.code.form.axes and SparseLu.of(self.code)) or BandLu(self.code, self.wiring)

    @cached_property
    def methods(self) -> list[Tableau]:
        """Those that fit in memory, the cheaper first."""
        if self._linear.num_entries > _LARGEST_MATRIX:
            return [TSIT5]
        # On the way to rest every system turns stiff, unless a delay keeps the steps short.
        return [RODAS5P] if self.needs.rest and not self.needs.history else [TSIT5, RODAS5P]

    @cached_property
    def step_seconds(self) -> dict[Tableau, float]:
        """For a block of lanes."""
        rates, wiring = 0, self.wiring
        for stage in self.code.system.rates:
            terms = sum(stencil_width(wiring.stencils[stage][node]) for node in stage.gathered)
            rates += wiring.num_points[stage] * costs.operations(walk(*self.code.hoisted[stage].results), terms)
        linear = self._linear
        return {
            TSIT5: costs.explicit_step(wiring.size, rates),
            RODAS5P: costs.implicit_step(wiring.size, rates, linear.num_tangents, *linear.operations),
        }

    def bound(self, method: Tableau, tied: int, tables: Mapping[str, Any]) -> "Attempt":
        """`tables` has further arguments for the system and the stepper."""
        linked = self._linked.get(method) or self._link(method)
        arguments = linked.arguments.given({**tables, "tied": tied, "leaders": np.arange(WIDTH) // tied * tied})
        system, can_pause = self._system_arguments.given(tables), self.needs.handover and not tables["measures_ranges"]
        return Attempt(method, linked.kernel, arguments, system, linked.work_size, tables["seconds"], can_pause)

    @cached_property
    def _system(self) -> Kernel:
        return Kernel(self.code.module(self.wiring))

    @cached_property
    def _system_arguments(self) -> Arguments:
        return self._system.arguments.given(self._shared)

    def _link(self, method: Tableau) -> _Linked:
        size, count, end = self.wiring.size, len(self.code.form.components), self._end
        system_at = NUM_VECTORS * size + NUM_PER_COMPONENT * count + self.code.header_size
        found: dict[str, Any] = {"size": size, "num_components": count, "system_at": system_at, **self._settings}
        functions = ("load", "first", "rates", "jump", "trigger", "read", "watch")
        found |= self._shared | {name: self._system.address(name) for name in functions}
        if not method.is_explicit:
            kernel, (own, end) = Kernel(self._linear.module(self.wiring)), self._linear.arguments(end)
            found |= {name: kernel.address(name) for name in ("factor", "solve")}
            found["linear"] = kernel.arguments.given(self._shared | own)
        kernel = stepper(method, self.needs)  # type: ignore[arg-type]
        return self._linked.setdefault(method, _Linked(kernel, kernel.arguments.given(found), system_at + end))
