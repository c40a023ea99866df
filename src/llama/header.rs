//! What a GGUF's header says of its model. Reading it touches no weights and no device.

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{NonNull, null_mut};

use anyhow::{Context as _, Result};
use llama_cpp_sys_2 as sys;

/// By `general.file_type`: the mixtures, which no one tensor's type names.
const MIXTURES: [(u32, &str); 12] = [
    (11, "Q3_K_S"),
    (12, "Q3_K_M"),
    (13, "Q3_K_L"),
    (14, "Q4_K_S"),
    (15, "Q4_K_M"),
    (16, "Q5_K_S"),
    (17, "Q5_K_M"),
    (21, "Q2_K_S"),
    (22, "IQ3_XS"),
    (27, "IQ3_M"),
    (28, "IQ2_S"),
    (29, "IQ2_M"),
];
const INFILL_PREFIXES: [&str; 5] =
    ["<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", "<PRE>"];

#[derive(Debug, Default)]
pub struct Header {
    pub architecture: String,
    pub parameters: u64,
    pub quantization: String,
    pub trained_context_tokens: usize,
    pub embedding_width: usize,
    pub chat_template: String,
    pub generates: bool,
    pub infills: bool,
}

struct File(NonNull<sys::gguf_context>);

impl Header {
    /// `parts` is a file, or the parts of a split one in order.
    pub fn read(parts: &[PathBuf]) -> Result<Self> {
        let files = parts.iter().map(|part| File::open(part)).collect::<Result<Vec<_>>>()?;
        let first = files.first().context("a model has a file")?;
        let architecture = first.text("general.architecture").unwrap_or_default();
        let setting = |key: &str| first.number(&format!("{architecture}.{key}"));
        let tensors: Vec<_> = files.iter().flat_map(File::tensors).collect();
        let weights_of = |kind: &str| {
            tensors.iter().filter(|tensor| tensor.0 == kind).map(|tensor| tensor.1).sum::<u64>()
        };
        let commonest = tensors.iter().map(|tensor| &tensor.0).max_by_key(|kind| weights_of(kind));
        let mixture =
            MIXTURES.iter().find(|(id, _)| Some(*id) == first.number("general.file_type"));
        Ok(Self {
            parameters: tensors.iter().map(|tensor| tensor.1).sum(),
            quantization: mixture
                .map(|(_, name)| (*name).into())
                .or(commonest.cloned())
                .unwrap_or_default(),
            trained_context_tokens: setting("context_length").unwrap_or(0) as usize,
            embedding_width: setting("embedding_length").unwrap_or(0) as usize,
            chat_template: first.text("tokenizer.chat_template").unwrap_or_default(),
            generates: setting("attention.causal") != Some(0)
                && setting("pooling_type").unwrap_or(0) == 0,
            infills: first.number("tokenizer.ggml.fim_pre_token_id").is_some()
                || first
                    .texts("tokenizer.ggml.tokens")
                    .any(|token| INFILL_PREFIXES.contains(&&*token)),
            architecture,
        })
    }
}

pub fn has_whole_header(path: &Path) -> bool {
    File::open(path).is_ok()
}

impl File {
    fn open(path: &Path) -> Result<Self> {
        // Until it has started, ggml prints its errors.
        super::backend::backend();
        let name = CString::new(path.as_os_str().as_bytes())?;
        let only_header = sys::gguf_init_params { no_alloc: true, ctx: null_mut() };
        // SAFETY: the string outlives the call.
        let handle = unsafe { sys::gguf_init_from_file(name.as_ptr(), only_header) };
        NonNull::new(handle)
            .map(Self)
            .with_context(|| format!("{} has no GGUF header", path.display()))
    }

    /// The key's index, if its value has this type. ggml aborts when asked for another.
    fn find(&self, key: &str, kind: sys::gguf_type) -> Option<i64> {
        let key = CString::new(key).ok()?;
        // SAFETY: the handle is alive, and the type is asked only of a key that exists.
        unsafe {
            let index = sys::gguf_find_key(self.0.as_ptr(), key.as_ptr());
            (index >= 0 && sys::gguf_get_kv_type(self.0.as_ptr(), index) == kind).then_some(index)
        }
    }

    fn number(&self, key: &str) -> Option<u32> {
        // SAFETY: `find` has checked the index and the type.
        unsafe {
            let count = self
                .find(key, sys::GGUF_TYPE_UINT32)
                .map(|at| sys::gguf_get_val_u32(self.0.as_ptr(), at));
            count.or(self
                .find(key, sys::GGUF_TYPE_BOOL)
                .map(|at| sys::gguf_get_val_bool(self.0.as_ptr(), at).into()))
        }
    }

    fn text(&self, key: &str) -> Option<String> {
        // SAFETY: `find` has checked the index and the type.
        self.find(key, sys::GGUF_TYPE_STRING)
            .map(|at| unsafe { copy(sys::gguf_get_val_str(self.0.as_ptr(), at)) })
    }

    fn texts(&self, key: &str) -> impl Iterator<Item = String> {
        let file = self.0.as_ptr();
        // SAFETY: `find` has checked that it is an array, and its items are read only if they are strings.
        self.find(key, sys::GGUF_TYPE_ARRAY).into_iter().flat_map(move |at| unsafe {
            let is_text = sys::gguf_get_arr_type(file, at) == sys::GGUF_TYPE_STRING;
            let count = if is_text { sys::gguf_get_arr_n(file, at) } else { 0 };
            (0..count).map(move |item| copy(sys::gguf_get_arr_str(file, at, item)))
        })
    }

    /// Each one's type, and how many weights it has.
    fn tensors(&self) -> Vec<(String, u64)> {
        let file = self.0.as_ptr();
        // SAFETY: the indexes are in range, and ggml has checked each type while reading.
        unsafe {
            let describe = |at| {
                let kind = sys::gguf_get_tensor_type(file, at);
                let blocks = sys::gguf_get_tensor_size(file, at) / sys::ggml_type_size(kind);
                (
                    copy(sys::ggml_type_name(kind)).to_uppercase(),
                    blocks as u64 * sys::ggml_blck_size(kind) as u64,
                )
            };
            (0..sys::gguf_get_n_tensors(file)).map(describe).collect()
        }
    }
}

/// # Safety
/// `text` must end in a NUL.
unsafe fn copy(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the handle is freed once.
        unsafe { sys::gguf_free(self.0.as_ptr()) }
    }
}
