cmake_minimum_required(VERSION 3.18)
project(weighbridge_kernels LANGUAGES CXX)

# Each family is a folder under csrc/ that holds table.h, body.cpp and binding.cpp.
set(FAMILIES
  activations
  amx
  errors
  floats
  fp4
  fp8
  ggml
  int8
  integers
  products
  rounding
  scores
)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

list(TRANSFORM FAMILIES REPLACE "(.+)" "csrc/\\1/body.cpp" OUTPUT_VARIABLE BODIES)
list(TRANSFORM FAMILIES REPLACE "(.+)" "csrc/\\1/binding.cpp" OUTPUT_VARIABLE BINDINGS)

nanobind_add_module(_native csrc/module.cpp csrc/arguments.cpp csrc/dispatch.cpp ${BINDINGS})
target_include_directories(_native PRIVATE csrc)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)

function(add_instruction_set name)
  string(TOUPPER ${name} upper_name)
  add_library(${name} OBJECT ${BODIES})
  target_include_directories(${name} PRIVATE csrc)
  target_compile_definitions(${name} PRIVATE WEIGHBRIDGE_${upper_name})
  # A fused multiply-add rounds once, so results would depend on the instruction set.
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -Wall -Wextra ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_instruction_set(avx2 -mavx2 -mf16c -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon)
endif()

install(TARGETS _native LIBRARY DESTINATION weighbridge_kernels)
