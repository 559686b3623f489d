; What TVM cannot spell for AMD GPUs. It is linked into every code object.

declare void @llvm.amdgcn.s.barrier()

; TVM's barrier is a bare s_barrier, which does not wait for earlier writes to shared memory.
define linkonce_odr hidden i32 @precast_barrier() convergent nounwind {
  fence syncscope("workgroup") release
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire
  ret i32 0
}

define linkonce_odr hidden i32 @precast_fence() nounwind {
  fence syncscope("agent") acq_rel
  ret i32 0
}

define linkonce_odr hidden i32 @precast_increment(ptr addrspace(1) %counter) nounwind {
  %before = atomicrmw add ptr addrspace(1) %counter, i32 1 syncscope("agent") monotonic
  ret i32 %before
}

; LLVM's own choice is version 6, which ROCm loads only from 6.3 on.
!llvm.module.flags = !{!0}
!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}
