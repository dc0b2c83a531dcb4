# Builds the OpenCL runtime, the thread pool and the built-ins of the VM. They link to neither OpenCL nor TVM: the driver
# is opened at run time, and the symbols of TVM are found in the process that loads them.
cmake_minimum_required(VERSION 3.18)
project(tvm_acl_fusion LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)

function(ask_python variable expression)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "from importlib.metadata import distribution as d; print(${expression})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()
ask_python(TVM_HEADERS "d('apache-tvm').locate_file('tvm/include')")
ask_python(FFI_HEADERS "d('apache-tvm-ffi').locate_file('tvm_ffi/include')")
ask_python(BUILT_FOR "d('apache-tvm').version + ' ' + d('apache-tvm-ffi').version.split('.post')[0]")

function(add_runtime_library name folder)
  list(TRANSFORM ARGN PREPEND ${folder}/src/)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
  target_compile_options(${name} PRIVATE -Wall -Wextra)
  target_include_directories(${name} SYSTEM PRIVATE "${TVM_HEADERS}" "${FFI_HEADERS}")
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${name} LIBRARY DESTINATION ${folder})
endfunction()

add_runtime_library(acl_opencl tvm_acl_fusion/runtime/opencl driver.cc device_api.cc images.cc program.cc module.cc)
target_compile_definitions(acl_opencl PRIVATE ACL_BUILT_FOR="${BUILT_FOR}")
add_runtime_library(acl_threads tvm_acl_fusion/runtime thread_pool.cc)
add_runtime_library(acl_builtins tvm_acl_fusion/runtime builtins.cc)
