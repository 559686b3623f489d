; TVM's barrier for AMD GPUs is a bare s_barrier, which does not wait for earlier writes to shared memory.

declare void @llvm.amdgcn.s.barrier()

define linkonce_odr hidden i32 @precast_barrier() convergent nounwind {
  fence syncscope("workgroup") release
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire
  ret i32 0
}
