find_package(Threads REQUIRED)

add_library(ftops_cpu_common OBJECT binding.cc binding_matrices.cc binding_mixers.cc chain.cc
            linux.cc)
target_link_libraries(ftops_cpu_common PRIVATE tvm_ffi::header)

set(sources attention.cc delta_rule.cc experts.cc linear.cc pack.cc pool.cc recall.cc rotary.cc
            rows.cc sampling.cc quantised/linear.cc quantised/pack.cc quantised/rounding.cc)

# Each instruction set gets a library of its own. In a single one, the linker would be free to
# keep the AVX-512 copy of an inline function for everybody.
function(add_cpu_kernels isa)
  ftops_add_library(${isa} ${sources})
  target_include_directories(ftops_${isa} PRIVATE . ${isa})
  # Left to fuse multiplies and adds, the compiler may round two copies of a loop differently.
  target_compile_options(ftops_${isa} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall ${ARGN})
  # GCC merges identical lambdas, and then fails to flatten them into a tile's loop.
  target_compile_options(ftops_${isa} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-ipa-icf>)
  target_link_libraries(ftops_${isa} PRIVATE ftops_cpu_common Threads::Threads)
endfunction()

add_cpu_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  add_cpu_kernels(avx2 -mavx2 -mfma -mf16c -mprfchw) # Haswell skips PREFETCHW
  set(avx512 -mfma -mprfchw -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_cpu_kernels(avx512vnni ${avx512})
  add_cpu_kernels(avx512 ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_cpu_kernels(neon -march=armv8.2-a+dotprod)
endif()
