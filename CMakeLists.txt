# Builds the OpenCL runtime. It links to neither OpenCL nor TVM: it opens the driver at run time,
# and finds TVM's symbols in the process that loads it.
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

set(FOLDER tvm_acl_fusion/runtime/opencl)
add_library(acl_opencl MODULE
  ${FOLDER}/src/driver.cc ${FOLDER}/src/device_api.cc ${FOLDER}/src/program.cc ${FOLDER}/src/module.cc)
set_target_properties(acl_opencl PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
target_compile_options(acl_opencl PRIVATE -Wall -Wextra)
target_compile_definitions(acl_opencl PRIVATE ACL_BUILT_FOR="${BUILT_FOR}")
target_include_directories(acl_opencl SYSTEM PRIVATE "${TVM_HEADERS}" "${FFI_HEADERS}")
target_link_libraries(acl_opencl PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS acl_opencl LIBRARY DESTINATION ${FOLDER})
