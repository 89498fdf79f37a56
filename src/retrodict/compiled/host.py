"""The processor that code is generated for, and just-in-time compilation for it."""

import os
import threading
from functools import lru_cache

import llvmlite.binding as llvm

from retrodict.errors import ProblemError

_LEVELS = {"avx2": "x86-64-v3", "sse": "x86-64-v2"}


def _processor() -> tuple[str, str, int]:
    """LLVM's name for it, its features and its lanes. RETRODICT_SIMD holds an x86 to older instructions."""
    features, level = llvm.get_host_cpu_features(), os.environ.get("RETRODICT_SIMD", "").lower()
    if level and level not in _LEVELS:
        raise ProblemError(f"RETRODICT_SIMD is {level!r}. Set it to avx2 or sse, or unset it.")
    if level and features.get(level):
        return _LEVELS[level], "", 4
    # Two narrow registers side by side hide each other's latency, so there are never fewer than four lanes.
    return llvm.get_host_cpu_name(), features.flatten(), 8 if features.get("avx512f") else 4


_NAME, _FEATURES, WIDTH = _processor()
_LOCK = threading.Lock()


class Library:
    """Machine code, which lives as long as this object does."""

    def __init__(self, text: str) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(cpu=_NAME, features=_FEATURES, opt=1, jit=True)
        module = llvm.parse_assembly(text)
        module.verify()
        # The generator shares and hoists expressions itself, so variables in registers are all that it needs.
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0))
        for function in module.functions:
            if not function.is_declaration:
                passes = llvm.create_new_function_pass_manager()
                passes.add_sroa_pass()
                passes.add_aggressive_dce_pass()
                passes.run(function, builder)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)


@lru_cache(maxsize=64)
def library(text: str) -> Library:
    """From LLVM assembly."""
    with _LOCK:
        return Library(text)
