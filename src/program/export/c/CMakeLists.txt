# Made by fusegraph. Build it alone, or take it with add_subdirectory and link to model_launcher.
cmake_minimum_required(VERSION 3.18)
project(model_export LANGUAGES C)

add_library(model_launcher STATIC model_launcher.c)
set_target_properties(model_launcher PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(model_launcher PRIVATE c_std_99)
target_include_directories(model_launcher PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")

# The toolkit is used if it is there, but the driver is enough.
find_package(CUDAToolkit QUIET)
if(TARGET CUDA::cuda_driver)
    target_link_libraries(model_launcher PUBLIC CUDA::cuda_driver)
else()
    find_library(CUDA_DRIVER NAMES libcuda.so.1 cuda PATHS ENV LD_LIBRARY_PATH REQUIRED)
    target_link_libraries(model_launcher PUBLIC "${CUDA_DRIVER}")
endif()

add_executable(model_test model_test.c)
target_compile_features(model_test PRIVATE c_std_99)
target_link_libraries(model_test PRIVATE model_launcher $<$<BOOL:${UNIX}>:m>)
enable_testing()
add_test(NAME model_test COMMAND model_test "${CMAKE_CURRENT_SOURCE_DIR}")

# After a change to model_kernels.cu, build this target to replace the cubin and the PTX.
find_program(NVCC nvcc HINTS "${CUDAToolkit_BIN_DIR}")
if(NVCC)
    add_custom_target(model_kernels
        COMMAND "${NVCC}" -std=c++17 -gencode=arch=compute_@ARCHITECTURE@,code=sm_@ARCHITECTURE@ -cubin model_kernels.cu
        COMMAND "${NVCC}" -std=c++17 -gencode=arch=compute_@ARCHITECTURE@,code=compute_@ARCHITECTURE@ -ptx model_kernels.cu
        WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
        VERBATIM)
endif()
