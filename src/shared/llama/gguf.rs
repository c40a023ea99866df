//! A GGUF file's header, as ggml reads it.

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{NonNull, null_mut};

use anyhow::{Context as _, Result};
use llama_cpp_sys_2 as sys;

pub(super) struct Gguf(NonNull<sys::gguf_context>);

/// A tensor, as a file lists it.
pub(super) struct Listed {
    pub name: String,
    pub kind: u32,
    /// The innermost first.
    pub shape: Vec<usize>,
    /// From the start of the file.
    pub offset: u64,
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Self> {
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

    pub fn number(&self, key: &str) -> Option<u32> {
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

    pub fn text(&self, key: &str) -> Option<String> {
        // SAFETY: `find` has checked the index and the type.
        self.find(key, sys::GGUF_TYPE_STRING)
            .map(|at| unsafe { copy(sys::gguf_get_val_str(self.0.as_ptr(), at)) })
    }

    pub fn texts(&self, key: &str) -> impl Iterator<Item = String> {
        let file = self.0.as_ptr();
        // SAFETY: `find` has checked that it is an array, and its items are read only if they are strings.
        self.find(key, sys::GGUF_TYPE_ARRAY).into_iter().flat_map(move |at| unsafe {
            let is_text = sys::gguf_get_arr_type(file, at) == sys::GGUF_TYPE_STRING;
            let count = if is_text { sys::gguf_get_arr_n(file, at) } else { 0 };
            (0..count).map(move |item| copy(sys::gguf_get_arr_str(file, at, item)))
        })
    }

    pub fn fraction(&self, key: &str) -> Option<f32> {
        // SAFETY: `find` has checked the index and the type.
        self.find(key, sys::GGUF_TYPE_FLOAT32)
            .map(|at| unsafe { sys::gguf_get_val_f32(self.0.as_ptr(), at) })
    }

    /// An empty list is one too, whatever it would hold.
    pub fn integers(&self, key: &str) -> Option<Vec<i32>> {
        let file = self.0.as_ptr();
        let at = self.find(key, sys::GGUF_TYPE_ARRAY)?;
        // SAFETY: `find` has checked that it is an array, and its items are read only if they are of this type.
        unsafe {
            let count = sys::gguf_get_arr_n(file, at);
            let item =
                |item| sys::gguf_get_arr_data(file, at).cast::<i32>().add(item).read_unaligned();
            (count == 0 || sys::gguf_get_arr_type(file, at) == sys::GGUF_TYPE_INT32)
                .then(|| (0..count).map(item).collect())
        }
    }

    pub fn tensors(&self) -> Vec<Listed> {
        let file = self.0.as_ptr();
        // SAFETY: the indexes are in range, and a tensor has four sizes.
        unsafe {
            let describe = |at| Listed {
                name: copy(sys::gguf_get_tensor_name(file, at)),
                kind: sys::gguf_get_tensor_type(file, at),
                shape: (0..4)
                    .map(|size| *sys::gguf_get_tensor_ne(file, at).add(size) as usize)
                    .collect(),
                offset: (sys::gguf_get_data_offset(file) + sys::gguf_get_tensor_offset(file, at))
                    as u64,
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

impl Drop for Gguf {
    fn drop(&mut self) {
        // SAFETY: the handle is freed once.
        unsafe { sys::gguf_free(self.0.as_ptr()) }
    }
}
