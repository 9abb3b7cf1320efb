if("$ENV{CUDACXX}" STREQUAL "none")
  return()
endif()

include(CheckLanguage)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE) # an earlier build's failure to find nvcc is not final
endif()
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  separate_arguments(nvcc UNIX_COMMAND "$ENV{CUDACXX}")
  if(NOT nvcc)
    unset(nvcc)
    find_program(nvcc nvcc NO_CACHE)
  endif()
  if(NOT nvcc)
    message(WARNING "No nvcc was found, so this build runs on CPUs only. For GPUs, put the CUDA "
                    "toolkit's nvcc on the PATH or name it in CUDACXX. See docs/gpu.md.")
    return()
  endif()
  # check_language keeps the compiler's words to itself.
  file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/probe.cu" "int main() {}\n")
  execute_process(
    COMMAND ${nvcc} probe.cu -o probe
    WORKING_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}"
    RESULT_VARIABLE status
    OUTPUT_VARIABLE cause
    ERROR_VARIABLE cause)
  message(FATAL_ERROR "${nvcc} cannot build a CUDA program (status: ${status}):\n${cause}\n"
                      "Name another nvcc in CUDACXX, or set CUDACXX=none to build for CPUs only. "
                      "glibc 2.42 and later need nvcc 13.2 or later. See docs/gpu.md.")
endif()

if(DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
else()
  set(CMAKE_CUDA_ARCHITECTURES OFF)
endif()
# With the runtime linked in, the library needs only a driver, and loads even without one.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

ftops_add_library(cuda attention.cu bindings.cc delta_rule.cu expand.cu experts.cu linear.cu
                  quantised.cu quantised_tiled.cu rotary.cu rows.cu sampling.cu tiled.cu)
target_include_directories(ftops_cuda PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set_target_properties(ftops_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
target_link_options(ftops_cuda PRIVATE "LINKER:--exclude-libs,ALL")

# The kernels use no instruction newer than 8.0, so they are compiled to PTX once, and only assembled
# for each architecture. Code for X.0 runs on every X.y, and any other card assembles the PTX itself.
if(NOT DEFINED ENV{CUDAARCHS})
  execute_process(
    COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code
    OUTPUT_VARIABLE known
    COMMAND_ERROR_IS_FATAL ANY)
  set(codes compute_80)
  foreach(code sm_80 sm_90 sm_100 sm_120)
    if(known MATCHES "${code}\n")
      string(APPEND codes ",${code}")
    endif()
  endforeach()
  set(options --gpu-architecture=compute_80 --gpu-code=${codes} --threads=0)
  target_compile_options(ftops_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
endif()
