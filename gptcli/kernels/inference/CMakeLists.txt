# The engine, without Python, so that tests/kernels can build it too.
add_library(inference STATIC ../thread_pool.cpp attention.cpp cache.cpp model.cpp weights.cpp simd/portable.cpp)
set_target_properties(inference PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_include_directories(inference PUBLIC .)
target_link_libraries(inference PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# Left to itself, the compiler would fuse a multiply and an add in one loop and not in its twin.
target_compile_options(inference PUBLIC -ffp-contract=off -fno-math-errno)

# Only these files get instruction-set flags, so the library loads on any CPU.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_sources(inference PRIVATE simd/avx2.cpp simd/avx512bw.cpp simd/avx512.cpp)
  set(avx512 "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma")
  set_source_files_properties(simd/avx2.cpp PROPERTIES COMPILE_FLAGS "-mavx2 -mfma -mf16c")
  set_source_files_properties(simd/avx512bw.cpp PROPERTIES COMPILE_FLAGS "${avx512}")
  set_source_files_properties(simd/avx512.cpp PROPERTIES COMPILE_FLAGS "${avx512} -mavx512vnni")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_sources(inference PRIVATE simd/neon.cpp)
  if(NOT APPLE)  # where every CPU has the dot product, and the compiler's default target is newer than this
    set_source_files_properties(simd/neon.cpp PROPERTIES COMPILE_FLAGS "-march=armv8.2-a+dotprod")
  endif()
endif()

if(COMMAND nanobind_add_module)
  nanobind_add_module(_inference NB_DOMAIN gptcli_inference binding.cpp)
  target_link_libraries(_inference PRIVATE inference)
  install(TARGETS _inference LIBRARY DESTINATION gptcli/kernels)
endif()
