# shellcheck shell=bash disable=SC2034
# Sourced by the other scripts: finds the checkout, and installs the build tools that are missing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

has() { command -v "$1" >/dev/null; }

# Takes Debian's package names.
install_packages() {
    [ $# -gt 0 ] || return 0
    local as_root=(env)
    [ "$(id -u)" = 0 ] || as_root=(sudo env)
    if has apt-get; then
        echo "longwick: installing $* with apt-get" >&2
        "${as_root[@]}" apt-get update -qq >&2
        "${as_root[@]}" DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >&2
    elif has brew; then
        echo "longwick: installing $* with brew" >&2
        brew install "$@" >&2
    else
        echo "longwick: please install these, or your system's equivalents: $*" >&2
        exit 1
    fi
}

has_libclang() {
    [ "$(uname)" = Darwin ] || [ -n "${LIBCLANG_PATH:-}" ] ||
        compgen -G '/usr/lib/llvm*/lib/libclang.so*' >/dev/null ||
        compgen -G '/usr/lib*/libclang.so*' >/dev/null
}

install_build_tools() {
    if ! has cargo; then
        echo "longwick: Rust is missing; install it from https://rustup.rs" >&2
        exit 1
    fi
    local missing=()
    has c++ || missing+=(g++)
    has make || missing+=(make)
    has cmake || missing+=(cmake)
    has_libclang || missing+=(libclang-dev)
    install_packages ${missing[@]+"${missing[@]}"}
}

# The official clients and the Python linters, in target/venv.
install_python_tools() {
    local venv=$root/target/venv wanted=$root/tests/clients/requirements.txt
    if ! cmp -s "$wanted" "$venv/requirements.txt"; then
        python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
        echo "longwick: installing the Python test clients into target/venv" >&2
        python3 -m venv "$venv"
        "$venv/bin/pip" install --quiet --disable-pip-version-check -r "$wanted"
        cp "$wanted" "$venv/requirements.txt"
    fi
    PATH=$venv/bin:$PATH
}

# llama.cpp would compile for nine kinds of card. Its choice stands if nvcc does not know these.
compile_for_local_cards() {
    [ -z "${CMAKE_CUDA_ARCHITECTURES:-}" ] && has nvcc && has nvidia-smi || return 0
    local cards known card list=
    cards=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null) || return 0
    known=$(nvcc --list-gpu-arch)
    for card in $(tr -d . <<<"$cards" | sort -u); do
        grep -qx "compute_$card" <<<"$known" || return 0
        list=${list:+$list;}$card-real
    done
    [ -z "$list" ] || export CMAKE_CUDA_ARCHITECTURES=$list
}

# LONGWICK_FEATURES, or else CUDA where its compiler is installed. Metal needs no feature.
features=${LONGWICK_FEATURES-$(if has nvcc; then echo cuda; fi)}
cargo_flags=(--release --locked --manifest-path "$root/Cargo.toml" --features "$features")

install_node_tools() {
    has npm || install_packages npm
    [ "$root/node_modules/.package-lock.json" -nt "$root/package-lock.json" ] ||
        npm ci --prefix "$root" --no-audit --no-fund --silent
}
