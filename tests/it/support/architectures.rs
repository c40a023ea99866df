//! A tiny random model of any architecture that llama.cpp can generate with. Its settings are in
//! tests/data/architectures.toml, and llama.cpp itself says which tensors go with those.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;
use std::process::Command;
use std::sync::{LazyLock, Once};

use llama_cpp_sys_2 as sys;
use toml::Table;

use super::gguf::{self, Tensor, Value};
use super::models::random_row;
use super::vocab;

/// By name, with the outermost size first.
type Shapes = BTreeMap<String, Vec<usize>>;

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/architectures.toml");
    std::fs::read_to_string(file).unwrap().parse().unwrap()
});

/// All of the pinned llama.cpp's that can generate.
pub fn all() -> Vec<String> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/modules/ggml-source");
    let ggml = String::from_utf8(Command::new(script).output().unwrap().stdout).unwrap();
    let source = std::fs::read_to_string(format!("{}/../src/llama-arch.cpp", ggml.trim())).unwrap();
    let entries = source.lines().filter(|line| line.trim_start().starts_with("{ LLM_ARCH_"));
    let names = entries.filter_map(|line| line.split('"').nth(1));
    let generates = |name: &&str| !is_among(name, &TABLE["cannot_generate"]);
    names.filter(generates).map(String::from).collect()
}

/// `changes` are to its settings.
pub fn write(architecture: &str, changes: Table, path: &Path) {
    let metadata = metadata(architecture, changes);
    gguf::write(path, &metadata, &[]).unwrap();
    let tensor = |(name, shape): (String, Vec<usize>)| {
        let width = shape[shape.len() - 1];
        let constant = constant(&name);
        let seed = name.clone();
        let row = move |row| {
            Ok(constant
                .map_or_else(|| random_row(7, &seed, row, width), |value| vec![value; width]))
        };
        Tensor { name, shape, is_exact: true, row: Box::new(row) }
    };
    let is_wanted = |(name, _): &(String, _)| {
        !settings(architecture, "without").keys().any(|part| name.contains(part))
    };
    let tensors: Vec<_> = shapes(path).into_iter().filter(is_wanted).map(tensor).collect();
    gguf::write(path, &metadata, &tensors).unwrap();
}

fn is_among(name: &str, names: &toml::Value) -> bool {
    names.as_str().unwrap().split_whitespace().any(|one| one == name || one == "*")
}

/// Those of a later group replace those of an earlier one.
fn settings(architecture: &str, kind: &str) -> Table {
    let groups = TABLE["group"].as_array().unwrap().iter();
    let own = groups.filter(|group| is_among(architecture, &group["of"]));
    own.filter_map(|group| group.get(kind)?.as_table().cloned()).flatten().collect()
}

fn metadata(architecture: &str, changes: Table) -> Vec<(String, Value)> {
    fn converted(key: &str, value: &toml::Value) -> Value {
        match value {
            toml::Value::Integer(number) if is_among(key, &TABLE["of_64_bits"]) => {
                Value::U64(*number as u64)
            }
            toml::Value::Integer(number) => Value::U32(*number as u32),
            toml::Value::Float(number) => Value::F32(*number as f32),
            toml::Value::Boolean(flag) => Value::Bool(*flag),
            toml::Value::Array(items) => {
                Value::List(items.iter().map(|item| converted(key, item)).collect())
            }
            _ => panic!("{key} is of no type that a model has"),
        }
    }
    let mut own = settings(architecture, "has");
    own.extend(changes);
    let more_tokens = own.remove("more_tokens").map_or(0, |count| count.as_integer().unwrap());
    let pieces: Vec<_> = (0..more_tokens).map(|at| format!("<{at}>").into_bytes()).collect();
    let own = own.into_iter().map(|(key, value)| {
        let value = converted(&key, &value);
        (if key.starts_with("xielu.") { key } else { format!("{architecture}.{key}") }, value)
    });
    let general = ("general.architecture".into(), Value::Text(architecture.into()));
    own.chain([general]).chain(vocab::metadata(&pieces, None, "smollm")).collect()
}

/// `None` is random.
fn constant(name: &str) -> Option<f32> {
    let mut constants = TABLE["constants"].as_table().unwrap().iter();
    let (_, value) = constants.find(|(part, _)| name.contains(*part) && !name.ends_with("bias"))?;
    Some(value.as_float().unwrap() as f32)
}

/// The file has only metadata.
fn shapes(file: &Path) -> Shapes {
    unsafe extern "C" fn note(tensor: *mut sys::ggml_tensor, shapes: *mut c_void) {
        // SAFETY: llama.cpp passes one of the model's tensors, and the map that it was given.
        unsafe {
            let name = CStr::from_ptr((*tensor).name.as_ptr()).to_string_lossy().into();
            let sizes = (*tensor).ne.into_iter().take(sys::ggml_n_dims(tensor) as usize);
            (*shapes.cast::<Shapes>())
                .insert(name, sizes.rev().map(|size| size as usize).collect());
        }
    }
    unsafe extern "C" fn log(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
        if level == sys::GGML_LOG_LEVEL_ERROR {
            // SAFETY: llama.cpp passes a C string.
            eprint!("{}", unsafe { CStr::from_ptr(text) }.to_string_lossy());
        }
    }
    static STARTED: Once = Once::new();
    let file = CString::new(file.to_str().unwrap()).unwrap();
    let mut shapes = Shapes::new();
    // SAFETY: the metadata and the model are each freed once, and the map outlives both.
    unsafe {
        STARTED.call_once(|| sys::llama_log_set(Some(log), std::ptr::null_mut()));
        let reading = sys::gguf_init_params { no_alloc: true, ctx: std::ptr::null_mut() };
        let metadata = sys::gguf_init_from_file(file.as_ptr(), reading);
        let params = sys::llama_model_default_params();
        let model =
            sys::llama_model_init_from_user(metadata, Some(note), (&raw mut shapes).cast(), params);
        assert!(!model.is_null(), "llama.cpp refuses its settings");
        sys::llama_model_free(model);
        sys::gguf_free(metadata);
    }
    shapes
}
