# One ggml back end, as a module for `longwick --backend-module`. `build` runs this.
#
# ggml's own modules need its shared libraries beside them. These find ggml in the binary instead,
# which exports it, so they are one file each.
cmake_minimum_required(VERSION 3.24)
project(longwick-module C CXX)

set(BACKEND "" CACHE STRING "cuda, vulkan or simulated")
set(GGML_SOURCE "" CACHE PATH "The ggml folder of the llama.cpp that the binary was built from")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(BACKEND STREQUAL "simulated")
    file(GLOB sources CONFIGURE_DEPENDS simulated/*.cpp)
    add_library(module MODULE ${sources})
    target_include_directories(module SYSTEM PRIVATE ${GGML_SOURCE}/include ${GGML_SOURCE}/src)
    target_compile_options(module PRIVATE -Wall -Wextra -Werror)
else()
    # The options that a CUDA or Vulkan build of the binary has.
    string(TOUPPER ${BACKEND} option)
    foreach(name GGML_${option} GGML_CUDA_GRAPHS GGML_CUDA_NO_VMM)
        set(${name} ON CACHE BOOL "")
    endforeach()
    foreach(name BUILD_SHARED_LIBS GGML_CPU GGML_CUDA_NCCL GGML_NATIVE GGML_OPENMP)
        set(${name} OFF CACHE BOOL "")
    endforeach()
    set(CMAKE_FIND_PACKAGE_TARGETS_GLOBAL ON)
    add_subdirectory(${GGML_SOURCE} ggml EXCLUDE_FROM_ALL)

    set(backend ggml-${BACKEND})
    target_compile_definitions(${backend} PRIVATE GGML_BACKEND_DL)
    if(BACKEND STREQUAL "vulkan")
        # It hides its symbols, and exports its entry point only with this.
        target_compile_definitions(${backend} PRIVATE GGML_BACKEND_SHARED)
    endif()
    get_target_property(libraries ${backend} LINK_LIBRARIES)
    list(REMOVE_ITEM libraries ggml-base)
    add_library(module MODULE $<TARGET_OBJECTS:${backend}>)
    add_dependencies(module ${backend})
    target_link_libraries(module PRIVATE ${libraries})
    if(BACKEND STREQUAL "vulkan" AND NOT APPLE)
        file(STRINGS ${GGML_SOURCE}/src/ggml-vulkan/ggml-vulkan-types.h definition
            REGEX "^#define MAX_PARAMETER_COUNT ")
        string(REGEX MATCH "[0-9]+" places "${definition}")
        target_sources(module PRIVATE vulkan/descriptors.cpp)
        target_compile_definitions(module PRIVATE PLACES_IN_A_SET=${places})
        target_link_options(module PRIVATE LINKER:--wrap=vkGetInstanceProcAddr)
    endif()
endif()

set_target_properties(module PROPERTIES PREFIX "" OUTPUT_NAME ${BACKEND} LINKER_LANGUAGE CXX)
if(APPLE)
    target_link_options(module PRIVATE LINKER:-undefined,dynamic_lookup)
else()
    # It calls its own functions, even in a binary that has the same back end built in.
    target_link_options(module PRIVATE LINKER:-Bsymbolic-functions LINKER:--strip-all)
    # A library beside the module comes first, such as the Vulkan loader in a kit.
    set_target_properties(module PROPERTIES BUILD_RPATH $ORIGIN)
endif()
