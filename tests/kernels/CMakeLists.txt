# scripts/checks/kernels.sh builds this in several ways.
cmake_minimum_required(VERSION 3.18...4.0)
project(kernel_checks LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
add_subdirectory(../../gptcli/kernels kernels)

add_library(checks OBJECT inference/check_kernels.cpp inference/check_model.cpp)
target_link_libraries(checks PUBLIC inference)

add_executable(check inference/main.cpp)
target_link_libraries(check PRIVATE checks)

# The linker takes this copy of the AVX-512 kernels, and so leaves the library's own.
add_executable(check_emulated_avx512 EXCLUDE_FROM_ALL inference/main.cpp inference/emulated_avx512.cpp)
target_compile_definitions(check_emulated_avx512 PRIVATE EMULATED_AVX512)
set_source_files_properties(inference/emulated_avx512.cpp
  PROPERTIES COMPILE_FLAGS "-O1 -mavx2 -mfma -mf16c -Wno-psabi")
target_link_libraries(check_emulated_avx512 PRIVATE checks)

add_executable(check_training training/main.cpp)
target_link_libraries(check_training PRIVATE training)
