# The CPU kernels for aarch64, as an install there would build them, and a program that calls them.
cmake_minimum_required(VERSION 3.24)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
project(bridge LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}")

# The Python package in TVM_FFI has a library for this machine only, but it has the source too.
add_library(header INTERFACE)
target_include_directories(header SYSTEM INTERFACE "${TVM_FFI}/include")
set(core backtrace container custom_allocator dtype error function init_once object tensor
         extra/json_parser)
list(TRANSFORM core REPLACE ".+" "${TVM_FFI}/src/ffi/\\0.cc")
add_library(tvm_ffi SHARED ${core})
target_compile_definitions(tvm_ffi PRIVATE TVM_FFI_EXPORTS TVM_FFI_USE_LIBBACKTRACE=0)
target_link_libraries(tvm_ffi PUBLIC header)
add_library(tvm_ffi::header ALIAS header)

function(ftops_add_library name)
  add_library(ftops_${name} SHARED ${ARGN})
  target_link_libraries(ftops_${name} PRIVATE tvm_ffi)
endfunction()
add_subdirectory(../../../cuda_ops/csrc/cpu cpu)

add_executable(bridge bridge.cc)
target_link_libraries(bridge PRIVATE tvm_ffi)
