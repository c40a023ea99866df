#!/bin/sh
# Installs the longwick build that suits this machine, after checking its checksum.
#   LONGWICK_VARIANT   cpu, cuda, vulkan or metal, instead of the one that is detected
#   LONGWICK_PREFIX    the binary goes into its bin/; by default ~/.local
set -eu

fail() {
    echo "longwick: $*" >&2
    exit 1
}

detect_variant() {
    case $1 in
    darwin-*) echo metal ;;
    linux-arm64) echo cpu ;;
    *)
        libraries=$(PATH=$PATH:/sbin ldconfig -p 2>/dev/null || true)
        case $libraries in
        *libcuda.so.1*) echo cuda ;;
        *libvulkan.so.1*) if ls /dev/dri/renderD* >/dev/null 2>&1; then echo vulkan; else echo cpu; fi ;;
        *) echo cpu ;;
        esac
        ;;
    esac
}

# All is in a function, so that a download of this script that breaks off runs none of it.
main() {
    url=${LONGWICK_DOWNLOAD_URL:-@URL@}
    case $url in @*) fail "set LONGWICK_DOWNLOAD_URL to the address of a release's files" ;; esac
    system=$(uname -sm | tr 'A-Z ' 'a-z-' | sed 's/aarch64/arm64/')
    file=longwick-$system-${LONGWICK_VARIANT:-$(detect_variant "$system")}.tar.gz
    prefix=${LONGWICK_PREFIX:-$HOME/.local}
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT

    curl -fsSL "$url/SHA256SUMS" -o "$work/sums" || fail "cannot download $url/SHA256SUMS"
    expected=$(awk -v file="$file" '$2 == file { print $1 }' "$work/sums")
    [ -n "$expected" ] || fail "this release has no $file; build from source instead"
    echo "longwick: downloading $file" >&2
    curl -fsSL "$url/$file" -o "$work/$file" || fail "cannot download $url/$file"
    actual=$(sha256sum "$work/$file" 2>/dev/null || shasum -a 256 "$work/$file")
    [ "${actual%% *}" = "$expected" ] || fail "$file has the wrong checksum; nothing was installed"

    tar -xzf "$work/$file" -C "$work"
    mkdir -p "$prefix/bin" "$prefix/share/doc/longwick"
    install -m 755 "$work/longwick" "$prefix/bin/longwick"
    install -m 644 "$work/LICENSE" "$work/THIRD-PARTY" "$prefix/share/doc/longwick"
    echo "longwick: installed $prefix/bin/longwick" >&2
    case :$PATH: in *:"$prefix/bin":*) ;; *) echo "longwick: add $prefix/bin to your PATH" >&2 ;; esac
}

main
