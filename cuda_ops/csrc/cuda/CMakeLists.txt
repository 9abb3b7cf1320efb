include(CheckLanguage)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE) # an earlier build's failure to find nvcc is not final
endif()
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  if(DEFINED ENV{CUDACXX})
    message(FATAL_ERROR "CUDACXX=$ENV{CUDACXX} cannot build a CUDA program. See docs/gpu.md.")
  endif()
  message(WARNING "No working nvcc was found, so this build runs on CPUs only. For GPUs, put the "
                  "CUDA toolkit's nvcc on the PATH or name it in CUDACXX. See docs/gpu.md.")
  return()
endif()

# Code for 8.0 also runs on 8.6 and 8.9, and newer cards compile 9.0's PTX when they load it.
set(architectures 80-real 90)
if(DEFINED ENV{CUDAARCHS})
  set(architectures $ENV{CUDAARCHS})
endif()
set(CMAKE_CUDA_ARCHITECTURES ${architectures})
# With the runtime linked in, the library needs only a driver, and loads even without one.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

ftops_add_library(cuda attention.cu bindings.cc delta_rule.cu experts.cu linear.cu quantised.cu
                  rotary.cu rows.cu sampling.cu)
target_include_directories(ftops_cuda PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set_target_properties(ftops_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
target_link_options(ftops_cuda PRIVATE "LINKER:--exclude-libs,ALL")
