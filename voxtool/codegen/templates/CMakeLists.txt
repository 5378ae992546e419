# Written by voxtool compile. In your own project, call add_subdirectory on this folder and link to @NAME@.

cmake_minimum_required(VERSION 3.16)
project(@NAME@ LANGUAGES C)

# Only the driver's header and library are needed, and no CUDA compiler.
set(toolkit ${CUDAToolkit_ROOT} $ENV{CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda)
find_path(CUDA_DRIVER_INCLUDE_DIR cuda.h HINTS ${toolkit} PATH_SUFFIXES include)
find_library(CUDA_DRIVER_LIBRARY NAMES cuda libcuda.so.1 HINTS ${toolkit} PATH_SUFFIXES lib64/stubs lib/stubs lib/x64)
if(NOT CUDA_DRIVER_INCLUDE_DIR OR NOT CUDA_DRIVER_LIBRARY)
  message(FATAL_ERROR "Set CUDA_DRIVER_INCLUDE_DIR to the folder of cuda.h, and CUDA_DRIVER_LIBRARY to libcuda.")
endif()

# The library may be the toolkit's stub, which must not be found when the program runs.
set(CMAKE_SKIP_BUILD_RPATH ON)

add_library(@NAME@ STATIC model.c)
set_target_properties(@NAME@ PROPERTIES C_STANDARD 99 POSITION_INDEPENDENT_CODE ON)
target_include_directories(@NAME@ PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(@NAME@ SYSTEM PUBLIC ${CUDA_DRIVER_INCLUDE_DIR})
target_link_libraries(@NAME@ PUBLIC ${CUDA_DRIVER_LIBRARY})

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  add_executable(model_example model_example.c)
  set_target_properties(model_example PROPERTIES C_STANDARD 99)
  target_link_libraries(model_example PRIVATE @NAME@)
endif()
