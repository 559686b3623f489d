"""The Relax passes that take `step` from kernel calls to code for TVM's virtual machine."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm.relax import transform

# The kernels place their own variables. Merging their storage would keep LLVM from holding them in registers, and
# shrinking it to a step's tokens would keep it off the stack.
DISABLED_PASSES = ["s_tir.CompactBufferAllocation"]
DISABLED_PASSES += ["s_tir.HoistIfThenElse", "s_tir.InjectPermutedLayout", "s_tir.InjectVirtualThread"]  # only slow
PASS_CONFIG = {"tirx.disable_storage_rewrite": True, "tirx.disable_cse_tir": True}


def relax_pipeline(
    *, legalize: Mapping[str, Any] | None = None, schedule: Sequence[Any] = (), after_planning: Sequence[Any] = ()
) -> tvm.transform.Pass:
    """TVM's default order, less its search for reshapes, which cannot read kernels that were not made from blocks."""
    return tvm.transform.Sequential(
        [
            transform.LegalizeOps(legalize),
            *schedule,
            transform.ToNonDataflow(),
            transform.RemovePurityChecking(),
            transform.CallTIRRewrite(),
            transform.StaticPlanBlockMemory(),
            *after_planning,
            transform.LowerAllocTensor(),
            transform.KillAfterLastUse(),
            transform.LowerRuntimeBuiltin(),
            transform.ComputePrimValue(),
            transform.VMShapeLower(),
            transform.AttachGlobalSymbol(),
        ]
    )
