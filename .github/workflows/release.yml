name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  LONGWICK_DOWNLOAD_URL: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}
  LONGWICK_MAINTAINER: ${{ vars.MAINTAINER }}

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: The tag is the version
        run: grep -qx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: .ci/run

  build:
    # Linux builds in Debian 12, whose binaries start on Ubuntu 22.04 too, whatever runners there are.
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, container: "rust:1-bookworm", variant: cpu }
          - { runner: ubuntu-24.04, container: "rust:1-bookworm", variant: cuda }
          - { runner: ubuntu-24.04, container: "rust:1-bookworm", variant: vulkan }
          - { runner: ubuntu-24.04-arm, container: "rust:1-bookworm", variant: cpu }
          - { runner: macos-15, container: "", variant: metal }
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    steps:
      - uses: actions/checkout@v4
      - if: matrix.variant == 'cuda'
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: cuda
          create-args: >-
            cuda-version=12.8 cuda-nvcc-tools cuda-nvcc-impl cuda-cccl cuda-driver-dev
            cuda-cudart-dev cuda-cudart-static libcublas-dev libcublas-static
      - if: matrix.variant == 'cuda'
        run: echo "CUDA_PATH=$MAMBA_ROOT_PREFIX/envs/cuda" >>"$GITHUB_ENV"
      # Debian 12's shader compiler and loader will do, but its headers are too old.
      - if: matrix.variant == 'vulkan'
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: vulkan
          create-args: libvulkan-headers spirv-headers
      - if: matrix.variant == 'vulkan'
        run: |
          apt-get update && apt-get install -y glslc libvulkan-dev
          headers=$MAMBA_ROOT_PREFIX/envs/vulkan
          printf '%s\n' "VULKAN_SDK=$headers" "CMAKE_PREFIX_PATH=$headers" >>"$GITHUB_ENV"
      - run: packaging/archive ${{ matrix.variant }}
      - if: runner.os == 'Linux'
        run: packaging/deb ${{ matrix.variant }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}-${{ matrix.variant }}
          path: |
            target/dist/*
            target/debian/*

  publish:
    needs: [test, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: { path: target, merge-multiple: true }
      - run: packaging/source-tarball && packaging/finish
      - name: Sign the apt repository
        env:
          APT_KEY: ${{ secrets.APT_KEY }}
        run: |
          gpg --batch --import <<<"$APT_KEY"
          packaging/apt-repository target/dist "$(gpg --list-secret-keys --with-colons | awk -F: '/^fpr/ { print $10; exit }')"
      - run: gh release create "$GITHUB_REF_NAME" target/dist/* --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
