# The two libraries have no Python in them, so that tests/kernels can build them too.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

add_library(inference STATIC thread_pool.cpp inference/simd/portable.cpp)
add_library(training STATIC thread_pool.cpp training/scratch.cpp)
foreach(library inference training)
  target_include_directories(${library} PUBLIC ${library})
  target_link_libraries(${library} PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
endforeach()

# Left to itself, the compiler would fuse a multiply and an add in one loop and not in its twin.
set(inference_flags -ffp-contract=off -fno-math-errno)
target_compile_options(inference PUBLIC ${inference_flags})
# These let loops with comparisons and square roots vectorize. Unlike -ffast-math, they keep NaN.
set(training_flags -ffp-contract=fast -fno-math-errno -fno-trapping-math)

# Compiles a file of simd/ with further flags. No other file gets them, so the library loads on any CPU.
function(add_instruction_set library name source)
  add_library(${library}_${name} OBJECT ${library}/simd/${source})
  target_compile_definitions(${library}_${name} PRIVATE OPERATIONS=${name}_operations)
  target_compile_options(${library}_${name} PRIVATE ${${library}_flags} ${ARGN})
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:${library}_${name}>)
endfunction()

add_instruction_set(training baseline operations.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512)
  add_instruction_set(inference avx2 avx2.cpp ${avx2})
  add_instruction_set(inference avx512bw avx512.cpp ${avx512} -DWITHOUT_VNNI)
  add_instruction_set(inference avx512 avx512.cpp ${avx512} -mavx512vnni)
  add_instruction_set(training avx2 operations.cpp ${avx2})
  add_instruction_set(training avx512 operations.cpp ${avx512})
  add_instruction_set(training avx512_vnni operations.cpp ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  if(NOT APPLE)  # where every CPU has the dot product, and the compiler's default target is newer than this
    set(dot_product -march=armv8.2-a+dotprod)
  endif()
  add_instruction_set(inference neon neon.cpp ${dot_product})
endif()
