"""Compiles a kernel to PTX, which the driver compiles for whatever card it has."""

import re
from functools import lru_cache

import llvmlite.binding as llvm

from ...base.locks import NO_FORK
from .kernel import Spec, kernel_text

_TRIPLE = "nvptx64-nvidia-cuda"
# The oldest that CUDA 13 takes. Nothing here needs more.
_ARCHITECTURE = "sm_75"
# Each takes 8 bytes. More than 4 KiB of them need PTX 8.1, and so a driver for CUDA 12.1.
_USUAL_PARAMETERS = 512

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


@lru_cache(maxsize=256)
def ptx_of(spec: Spec) -> str:
    """Return the PTX of a kernel."""
    text = kernel_text(spec)
    with (
        NO_FORK,
        llvm.Target.from_triple(_TRIPLE).create_target_machine(cpu=_ARCHITECTURE, opt=2) as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
        module.verify()
        ptx: str = machine.emit_assembly(module)
    if ptx.count(".param .") > _USUAL_PARAMETERS:
        ptx = re.sub(r"\.version [67]\.\d", ".version 8.1", ptx, count=1)
    # Without the size of a block, the assembler may use more registers than one can have. Without a number
    # of blocks, it may spill to fit more of them. Versions of LLVM differ in how they are told these.
    bounds = f".maxntid {spec.mapping.threads}, 1, 1\n.minnctapersm 1"
    functions, entry, rest = ptx.partition(".entry ")
    return functions + entry + rest.replace("\n)\n{", f"\n)\n{bounds}\n{{", 1)
