"""The Relax passes that take `step` from kernel calls to code for TVM's virtual machine."""

import tvm
from tvm.relax import transform


def relax_pipeline() -> tvm.transform.Pass:
    """TVM's default order, less its search for reshapes, which cannot read kernels that were not made from blocks."""
    return tvm.transform.Sequential(
        [
            transform.LegalizeOps(),
            transform.ToNonDataflow(),
            transform.RemovePurityChecking(),
            transform.CallTIRRewrite(),
            transform.StaticPlanBlockMemory(),
            transform.LowerAllocTensor(),
            transform.KillAfterLastUse(),
            transform.LowerRuntimeBuiltin(),
            transform.ComputePrimValue(),
            transform.VMShapeLower(),
            transform.AttachGlobalSymbol(),
        ]
    )
