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
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
      - name: The tag is the version
        run: grep -qx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: .ci/run

  build:
    # The oldest runners give the binaries that the most systems can run. Vulkan needs a newer glslc.
    strategy:
      matrix:
        include:
          - { runner: ubuntu-22.04, variant: cpu }
          - { runner: ubuntu-22.04, variant: cuda }
          - { runner: ubuntu-24.04, variant: vulkan }
          - { runner: ubuntu-22.04-arm, variant: cpu }
          - { runner: macos-14, variant: metal }
    runs-on: ${{ matrix.runner }}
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
      - if: matrix.variant == 'vulkan'
        run: sudo apt-get update && sudo apt-get install -y libvulkan-dev glslc spirv-headers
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
