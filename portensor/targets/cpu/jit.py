"""Compiles LLVM IR for this processor, in memory."""

import weakref
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from ...base import system
from ...base.locks import NO_FORK
from ...compiler.llvm.builder import Function, Value

llvm.check_jit_execution()  # which raises where the system refuses executable memory
llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
for _name, _address in system.native_symbols().items():
    llvm.add_symbol(_name, _address)

_TRIPLE: str = llvm.get_process_triple()
try:
    _FEATURES = llvm.get_host_cpu_features()
except RuntimeError:  # LLVM cannot list them on every system, and then goes by the processor's name.
    _FEATURES = llvm.FeatureMap()
#: The width of a vector register.
VECTOR_BYTES = 64 if _FEATURES.get("avx512bw") else 32 if _FEATURES.get("avx2") else 16
#: Without instructions for float16, LLVM would call helpers that the process may lack.
CONVERTS_FLOAT16 = system.ARM or bool(_FEATURES.get("f16c"))


#: The engines and contexts of code that is no longer used. The next compilation frees them.
_unused: list[tuple[Any, Any]] = []


class Compiled:
    """Machine code for some functions, each given with its result. It lasts as long as this object."""

    def __init__(self, functions: Sequence[tuple[Function, Value | None]]) -> None:
        defined = tuple(f"@{function.name}(" for function, _ in functions)
        declarations = {line for function, _ in functions for line in function.declarations}
        external = sorted(line for line in declarations if not any(name in line for name in defined))
        text = "\n".join([*external, *(function.text(result) for function, result in functions)])
        with NO_FORK:
            while _unused:
                for resource in _unused.pop():
                    resource.close()
            machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(
                cpu=llvm.get_host_cpu_name(), features=_FEATURES.flatten(), opt=2, jit=True
            )
            context = llvm.create_context()  # its own, because a context keeps every constant it has seen
            module = llvm.parse_assembly(text, context)
            module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
            module.verify()
            _tidy(module, machine)
            engine = llvm.create_mcjit_compiler(module, machine)
            engine.finalize_object()
            self.addresses: dict[str, int] = {
                f.name: engine.get_function_address(f.name) for f, _ in functions
            }
            self._owners = engine, context  # for code that must outlast the finalizers' own registry
            # Not freed at exit, when another thread may still be running it.
            weakref.finalize(self, _unused.append, (engine, context)).atexit = False


def _tidy(module: Any, machine: Any) -> None:
    """Run the few passes that explicit vector code needs."""
    with (
        llvm.create_pipeline_tuning_options() as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)
