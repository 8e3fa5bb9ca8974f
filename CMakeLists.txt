cmake_minimum_required(VERSION 3.18...4.0)
project(gptcli LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(gptcli/kernels)
foreach(library inference training)
  nanobind_add_module(_${library} NOMINSIZE NB_DOMAIN gptcli_${library} gptcli/kernels/${library}/binding.cpp)
  target_link_libraries(_${library} PRIVATE ${library})
endforeach()
install(TARGETS _inference LIBRARY DESTINATION gptcli/kernels)
install(TARGETS _training LIBRARY DESTINATION gptcli/kernels/training)
