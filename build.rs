//! Compiles the C++ shim and the RPC back end against the llama.cpp source that the sys crate vendors.

use std::path::{Path, PathBuf};
use std::{env, fs};

use sha2::{Digest, Sha256};

const SHIM: &str = "src/shared/llama/shim";

fn main() {
    let source = llama_source();
    check_mirrored(&source);
    let mut build = cc::Build::new();
    build.cpp(true).std("c++17").define("NDEBUG", None);
    for folder in ["common", "include", "src", "ggml/include", "ggml/src", "vendor", "tools/mtmd"] {
        // As system headers, so that warnings are about our code only.
        build.flag("-isystem").flag(source.join(folder));
    }

    // The sys crate has no feature for the RPC back end, and a CMake variable for it would not
    // survive `cargo install --git`.
    let rpc =
        ["ggml-rpc.cpp", "transport.cpp"].map(|file| source.join("ggml/src/ggml-rpc").join(file));
    build.clone().warnings(false).files(rpc).compile("longwick_rpc");

    let shim = fs::read_dir(SHIM).expect("the shim is in the source").flatten();
    let mut files: Vec<_> = shim.map(|file| file.path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "cpp"));
    files.sort();
    // parts.h says why.
    build.flag("-fno-access-control").files(files);
    build.compile("longwick_shim");
    declare_shim();
    println!("cargo:rerun-if-changed={SHIM}");

    // A back end that is loaded as a module calls the binary's own ggml.
    let export = match env::var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("macos") => "-export_dynamic",
        _ => "--export-dynamic-symbol=ggml_*",
    };
    println!("cargo:rustc-link-arg-bins=-Wl,{export}");
}

/// A new llama.cpp could compile, and the shim then overrun a vector that it does not know of.
fn check_mirrored(source: &Path) {
    let list =
        fs::read_to_string(format!("{SHIM}/mirrored.txt")).expect("the list is in the source");
    let mut changes = String::new();
    for line in list.lines().filter(|line| !line.starts_with('#')) {
        let [known, file, opening, ours] = line.split(" | ").collect::<Vec<_>>()[..] else {
            panic!("this line of mirrored.txt does not have four parts: {line}");
        };
        let now = digest(&fs::read_to_string(source.join(file)).unwrap_or_default(), opening);
        if now.as_deref() != Some(known) {
            let now = now.map_or("is gone".into(), |digest| format!("is now {digest}"));
            changes += &format!("\n  `{opening}` in {file} {now}: read {ours} again");
        }
    }
    assert!(changes.is_empty(), "llama.cpp has changed what {SHIM}/mirrored.txt lists:{changes}");
}

/// Of every definition that has this opening, up to its closing brace, without comments and spaces.
fn digest(source: &str, opening: &str) -> Option<String> {
    let mut code = String::new();
    let mut is_inside = false;
    for line in source.lines() {
        is_inside |= line.starts_with(opening) && !line.ends_with(';');
        if is_inside {
            code.extend(line.split("//").take(1).flat_map(str::split_whitespace));
        }
        is_inside &= !line.starts_with('}');
    }
    let hash = Sha256::digest(&code);
    (!code.is_empty()).then(|| hash[..6].iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Writes Rust's side of the shim's header. llama.cpp's types come from the sys crate.
fn declare_shim() {
    let out = PathBuf::from(env::var("OUT_DIR").expect("cargo sets OUT_DIR"));
    bindgen::builder()
        .header(format!("{SHIM}/shim.h"))
        .allowlist_item(
            "lw_.*|LW_SHORTLIST_LENGTH|LW_HEAD_ROWS_MAGIC|ggml_backend_rpc_.*|ggml_barrier",
        )
        .blocklist_type("llama_.*|ggml_.*")
        .rustified_enum("lw_.*")
        .generate()
        .expect("the shim's header is valid C")
        .write_to_file(out.join("shim.rs"))
        .expect("the build folder can be written");
}

/// The sys crate publishes only its build folder, whose CMake cache names the source.
fn llama_source() -> PathBuf {
    let root = env::var("DEP_LLAMA_ROOT").expect("llama-cpp-sys-2 sets DEP_LLAMA_ROOT");
    let cache = fs::read_to_string(Path::new(&root).join("build/CMakeCache.txt"))
        .expect("llama-cpp-sys-2 leaves a CMake cache");
    cache
        .lines()
        .find_map(|line| line.strip_prefix("CMAKE_HOME_DIRECTORY:INTERNAL="))
        .expect("the CMake cache names its source folder")
        .into()
}
