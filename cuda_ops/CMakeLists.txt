cmake_minimum_required(VERSION 3.24)
project(ftops LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m tvm_ffi.config --cmakedir
  OUTPUT_VARIABLE tvm_ffi_DIR
  OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
find_package(tvm_ffi CONFIG REQUIRED)

# pip installs tvm_ffi in a new temporary folder for each build. With its headers at a steady path,
# and touched only when they differ, ninja and ccache compile just what has changed.
set(include "${CMAKE_BINARY_DIR}/include")
get_target_property(folders tvm_ffi::header INTERFACE_INCLUDE_DIRECTORIES)
foreach(folder ${folders})
  file(GLOB_RECURSE headers RELATIVE "${folder}" "${folder}/*.h")
  foreach(header ${headers})
    configure_file("${folder}/${header}" "${include}/${header}" COPYONLY)
  endforeach()
endforeach()
set_target_properties(tvm_ffi::header tvm_ffi::shared
                      PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${include}")

# Builds libftops_<name>.so from the given sources, where ftops.library.load(name) finds it.
function(ftops_add_library name)
  add_library(ftops_${name} SHARED ${ARGN})
  target_link_libraries(ftops_${name} PRIVATE tvm_ffi::header tvm_ffi::shared)
  install(TARGETS ftops_${name} LIBRARY DESTINATION ftops)
endfunction()

foreach(device cpu cuda)
  if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/csrc/${device}/CMakeLists.txt")
    add_subdirectory(csrc/${device})
  endif()
endforeach()
