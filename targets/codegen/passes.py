"""The Relax passes that take `step` from kernel calls to code for TVM's virtual machine."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax
from tvm.relax import transform

from precast.targets.interface import Dump

# The kernels place their own variables. Merging their storage would keep LLVM from holding them in registers, and
# shrinking it to a step's tokens would keep it off the stack.
DISABLED_PASSES = [
    "s_tir.CompactBufferAllocation",
    # These three only slow the build down.
    "s_tir.HoistIfThenElse",
    "s_tir.InjectPermutedLayout",
    "s_tir.InjectVirtualThread",
]
# These change nothing in a CPU's machine code, and take a seventh of its build.
IDLE_ON_CPU = [
    "tirx.RemoveNoOp",
    "tirx.SplitHostDevice",
    "s_tir.ThreadSync",
    "s_tir.InjectSoftwarePipeline",
    "s_tir.InferFragment",
    "s_tir.LoopPartition",
    "s_tir.LowerVtcmAlloc",
    "s_tir.LowerThreadAllreduce",
    "s_tir.MergeSharedMemoryAllocations",
    "s_tir.InjectDoubleBuffer",
    "s_tir.TransformMmaBufferLayout",
    "s_tir.LowerAutoCopy",
]
PASS_CONFIG = {"tirx.disable_storage_rewrite": True, "tirx.disable_cse_tir": True}


def relax_pipeline(
    *,
    legalize: Mapping[str, Any] | None = None,
    schedule: Sequence[Any] = (),
    after_planning: Sequence[Any] = (),
    dump: Dump | None = None,
) -> tvm.transform.Pass:
    """Return TVM's default pipeline less two passes, with a target's own passes inserted.

    The search for reshapes is left out because it cannot read kernels that were not made from blocks. Killing each
    tensor after its last use is left out because it frees nothing once memory is planned.
    """
    passes = [
        transform.LegalizeOps(legalize),
        *schedule,
        transform.ToNonDataflow(),
        transform.RemovePurityChecking(),
        transform.CallTIRRewrite(),
        transform.StaticPlanBlockMemory(),
        tvm.transform.module_pass(_share_views, opt_level=0, name="ShareViews"),
        transform.CanonicalizeBindings(),
        *after_planning,
        transform.LowerAllocTensor(),
        transform.LowerRuntimeBuiltin(),
        transform.ComputePrimValue(),
        transform.VMShapeLower(),
        transform.AttachGlobalSymbol(),
    ]
    if dump:
        dumping = [_dump_pass(dump, "emitted")]
        for step in passes:
            dumping += [step, _dump_pass(dump, str(step.info.name))]
        passes = dumping
    return tvm.transform.Sequential(passes)


def _dump_pass(dump: Dump, name: str) -> tvm.transform.Pass:
    def show(module: tvm.IRModule, _: object) -> tvm.IRModule:
        dump(name, module.script())
        return module

    return tvm.transform.module_pass(show, opt_level=0, name="Dump")


def calls(binding: Any, operator: str) -> bool:
    """Return whether a binding's value is a call of that Relax operator."""
    return isinstance(binding.value, relax.Call) and binding.value.op == tvm.ir.Op.get(operator)


def _share_views(module: tvm.IRModule, _: object) -> tvm.IRModule:
    """Let later layers reuse the first layer's views of the planned memory, since they are all the same."""
    if "step" not in module:
        return module
    step = module["step"]
    rewritten = []
    views: dict[tuple[Any, ...], Any] = {}
    for binding in (binding for block in step.body.blocks for binding in block.bindings):
        view = binding.var
        if calls(binding, "relax.memory.alloc_tensor"):
            storage, offset, shape, dtype = binding.value.args[:4]
            view = views.setdefault((storage, str(offset), *map(str, shape.values), str(dtype.value)), view)
        rewritten.append(binding if view.same_as(binding.var) else relax.VarBinding(binding.var, view))
    body = relax.SeqExpr([relax.BindingBlock(rewritten)], step.body.body)
    builder = relax.BlockBuilder(module)
    function = relax.Function(step.params, body, step.ret_ty, is_pure=False, attrs=step.attrs)
    builder.update_func(module.get_global_var("step"), builder.normalize(function))
    return builder.get()
