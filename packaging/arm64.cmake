# llama-cpp-sys-2 holds Linux on Arm at armv8-a, without the dot product instructions that quantised
# models need for speed. CMake reads this file later than that setting.
set(GGML_CPU_ARM_ARCH armv8.2-a+dotprod+fp16 CACHE STRING "" FORCE)
