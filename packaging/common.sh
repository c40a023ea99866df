# shellcheck shell=bash disable=SC2034
# Sourced by the packaging scripts.

# shellcheck source=scripts/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/setup.sh"

version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$root/Cargo.toml")
dist=$root/target/dist

# Where a release's files are published. It is the one setting that names an address.
download_url() { echo "${LONGWICK_DOWNLOAD_URL:?set it to the address that the files of this release will have}"; }

# A folder that is deleted when the script ends.
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
chmod 755 "$stage"
umask 022

# The binary in $2, or else a new build of the variant in $1.
binary_of() { if [ -n "${2:-}" ]; then realpath "$2"; else "$root/packaging/build" "$1"; fi; }
