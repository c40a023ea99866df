//! Back ends that are not in the build, loaded from files that the user names.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context as _, Result, ensure};
use llama_cpp_sys_2 as sys;

use super::backend::explained;

#[derive(Clone)]
pub struct Module {
    pub path: PathBuf,
    /// The back end's name, such as `CUDA`.
    pub name: String,
}

/// In the order in which they were loaded.
pub fn modules() -> Vec<Module> {
    loaded().clone()
}

/// Adds the module's devices, for the life of the process. Loading it again does nothing.
pub fn load_module(named: &Path) -> Result<Module> {
    let load = || {
        // Given a bare name, the system would search its libraries instead.
        let path = named.canonicalize()?;
        ensure!(path.is_file(), "it is not a file");
        let mut loaded = loaded();
        if let Some(known) = loaded.iter().find(|module| module.path == path) {
            return Ok(known.clone());
        }
        let file = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the string outlives the call. The user vouches for the code that it runs.
        let back_end =
            explained(|| NonNull::new(unsafe { sys::ggml_backend_load(file.as_ptr()) }))?;
        // SAFETY: a registered back end and its name last as long as the process.
        let name = unsafe { CStr::from_ptr(sys::ggml_backend_reg_name(back_end.as_ptr())) };
        let module = Module { path, name: name.to_string_lossy().into_owned() };
        // Its devices would have the names of the other one's, and be counted twice.
        // SAFETY: as above.
        let first_of_name = unsafe { sys::ggml_backend_reg_by_name(name.as_ptr()) };
        ensure!(first_of_name == back_end.as_ptr(), "there is a {} back end already", module.name);
        // SAFETY: none of its devices has started a stream yet.
        unsafe { super::backend::watch_devices() };
        loaded.push(module.clone());
        Ok(module)
    };
    load().with_context(|| format!("cannot use the back end module {}", named.display()))
}

fn loaded() -> MutexGuard<'static, Vec<Module>> {
    static LOADED: Mutex<Vec<Module>> = Mutex::new(Vec::new());
    LOADED.lock().expect("nothing panics while loading a module")
}
