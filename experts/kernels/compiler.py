"""Compiles one family of kernels to an object file.

It runs as a process of its own, so that a server never carries Numba's start-up time or memory.
Usage: python -m experts.kernels.compiler OUTPUT PREFIX MODULE [ARGUMENT ...]
"""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding as llvm

from experts.kernels import targets


def _machine() -> Any:
    target = targets.chosen()
    assert target
    # Another target than the best is compiled as if for a CPU that has nothing better. So is Arm's, since a
    # CPU's name there implies features that the system may not have turned on.
    cpu, features = target.base_cpu, target.llvm_features
    if target == targets.available()[0] and "neon" not in target.features:
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(cpu, features, opt=3, jit=True)


def optimised_module(prefix: str, module_name: str, arguments: list[str]) -> Any:
    linked = None
    for name, (signature, function) in importlib.import_module(module_name).kernels(*arguments).items():
        compiled = numba.cfunc(signature, error_model="numpy", _nrt=False, forceinline=True)(function)
        module = llvm.parse_assembly(compiled.inspect_llvm())
        for symbol in (*module.functions, *module.global_variables):
            if symbol.name == compiled.native_name:
                symbol.name = prefix + name
            elif not symbol.is_declaration:
                symbol.linkage = "internal"
        if linked:
            linked.link_in(module)
        else:
            linked = module
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    # The kernels are vectorised and unrolled as written.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    # In a large kernel, one round may only find out that it never raises. A second then removes the handler.
    for _ in range(2):
        passes = llvm.create_pass_builder(_machine(), tuning)
        passes.getModulePassManager().run(linked, passes)
        if not _undefined(linked):
            break
    return linked


def _undefined(module: Any) -> list[str]:
    """Only a process that has loaded Numba could resolve these."""
    return [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]


def main(output: str, prefix: str, module_name: str, *arguments: str) -> None:
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    module = optimised_module(prefix, module_name, list(arguments))
    if needed := _undefined(module):
        sys.exit(f"{module_name} needs a run-time library: {needed}")
    unfinished = Path(f"{output}.{os.getpid()}")
    with unfinished.open("wb") as file:
        file.write(_machine().emit_object(module))
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
