//! Process-wide state of llama.cpp: its start-up, its log and its devices.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ffi::{CStr, c_char, c_void};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, OnceLock};

use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_sys_2 as sys;

/// The release of llama-cpp-2 that Cargo.toml pins.
pub const BINDINGS_VERSION: &str = "0.1.161";

thread_local! {
    /// The model file that this thread opened last.
    pub(super) static MODEL_FILE: RefCell<Option<PathBuf>> = const { RefCell::new(None) };
    /// That was for a dry run, whose warnings may be about a placement that is not taken.
    pub(super) static IS_PLANNING: Cell<bool> = const { Cell::new(false) };
    static FIRST_ERROR: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// A device refused an allocation. The same call may work later, when another program gives way.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OutOfMemory(pub String);

pub(super) fn backend() -> &'static LlamaBackend {
    static BACKEND: LazyLock<LlamaBackend> = LazyLock::new(|| {
        // SAFETY: `log` has the callback's signature and uses no user data.
        unsafe {
            sys::llama_log_set(Some(log), std::ptr::null_mut());
            sys::mtmd_log_set(Some(log_projector), std::ptr::null_mut());
        }
        // SAFETY: every use of ggml waits for this to end.
        unsafe { super::operations::install() };
        let backend = LlamaBackend::init().expect("llama.cpp is started only here");
        // SAFETY: no stream has been started yet.
        unsafe { watch_devices() };
        backend
    });
    &BACKEND
}

/// For the devices that are new.
///
/// # Safety
/// None of them has a stream yet.
pub(super) unsafe fn watch_devices() {
    // SAFETY: as the caller has promised.
    unsafe {
        super::shim::lw_watch_streams();
        super::shim::lw_watch_allocators();
    }
}

/// Its warnings are advice on llama-server's flags.
unsafe extern "C" fn log_projector(
    level: sys::ggml_log_level,
    text: *const c_char,
    data: *mut c_void,
) {
    let level = if level == sys::GGML_LOG_LEVEL_WARN { sys::GGML_LOG_LEVEL_INFO } else { level };
    // SAFETY: the arguments are passed on as they came.
    unsafe { log(level, text, data) }
}

unsafe extern "C" fn log(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
    // SAFETY: llama.cpp passes a C string that outlives the call.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    let text = text.trim();
    if level == sys::GGML_LOG_LEVEL_ERROR {
        // The GPU back ends log their reason just before they abort, so this cannot wait.
        if ["CUDA", "ggml_vulkan", "ggml_metal"].iter().any(|name| text.contains(name)) {
            tracing::error!("{text}");
        }
        FIRST_ERROR.with_borrow_mut(|first| _ = first.get_or_insert_with(|| text.to_owned()));
    }
    if level == sys::GGML_LOG_LEVEL_WARN && !IS_PLANNING.get() && is_news(text) {
        tracing::warn!("llama.cpp: {text}");
    } else if text.len() > 1 {
        tracing::debug!("llama.cpp: {text}");
    }
}

/// Whether a warning is the first of its kind, and not one that is a matter of course here.
fn is_news(warning: &str) -> bool {
    // They come of a resize, of an MTP head, of leaving one unread, and of embedding with a chat model.
    const EXPECTED: [&str; 4] = [
        "does not match expectation",
        "sharing with layer",
        "unused tensor",
        "default pooling_type",
    ];
    static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    // Those about each layer or token differ only from their first number on.
    let kind = warning.split(|letter: char| letter.is_ascii_digit()).next().unwrap_or_default();
    warning.len() > 1
        && !EXPECTED.iter().any(|expected| warning.contains(expected))
        && SEEN.lock().is_ok_and(|mut seen| seen.insert(kind.trim_end().to_owned()))
}

/// Runs a call that explains its failures only in the log. The first error there words the message,
/// but only an allocator's refusal makes it `OutOfMemory`.
pub(super) fn explained<T>(call: impl FnOnce() -> Option<T>) -> anyhow::Result<T> {
    backend();
    FIRST_ERROR.set(None);
    // SAFETY: this only clears a flag.
    unsafe { super::shim::lw_forget_refusals() };
    call().ok_or_else(|| {
        let line = FIRST_ERROR.take().unwrap_or_else(|| "llama.cpp gave no reason".into());
        let without_function = line.split_once(": ").filter(|(name, _)| !name.contains(' '));
        let reason = without_function.map_or(&*line, |(_, reason)| reason).to_owned();
        if was_refused_memory() { OutOfMemory(reason).into() } else { anyhow::anyhow!(reason) }
    })
}

/// Since `explained` began. Some calls go on regardless.
pub(super) fn was_refused_memory() -> bool {
    // SAFETY: this only reads a flag.
    unsafe { super::shim::lw_was_refused() }
}

/// Has `report` called with the reason when llama.cpp is about to abort the process.
pub fn on_abort(report: impl Fn(&str) + Send + Sync + 'static) {
    type Report = Box<dyn Fn(&str) + Send + Sync>;
    static REPORT: OnceLock<Report> = OnceLock::new();
    unsafe extern "C" fn aborting(message: *const c_char) {
        // SAFETY: ggml passes a C string that outlives the call.
        let message = unsafe { CStr::from_ptr(message) }.to_string_lossy();
        // The message opens with the path that the source had when it was compiled.
        let reason = message.split_once(": ").map_or(&*message, |(_, reason)| reason).trim();
        let file =
            MODEL_FILE.take().map(|file| format!(" on {}", file.display())).unwrap_or_default();
        REPORT.get().inspect(|report| report(&format!("llama.cpp gave up{file}: {reason}")));
    }
    REPORT.get_or_init(|| Box::new(report));
    // SAFETY: `aborting` has the callback's signature.
    unsafe { sys::ggml_set_abort_callback(Some(aborting)) };
}

static OPERATIONS: AtomicU64 = AtomicU64::new(0);

/// How many operations the CPU has computed. It rises during a batch, however long that takes; with
/// a GPU it still rises for each pass, since the CPU looks up the tokens' embeddings.
pub fn operations_done() -> u64 {
    OPERATIONS.load(Ordering::Relaxed)
}

/// ggml asks this after each operation whether it should stop.
pub(super) extern "C" fn count_progress(_: *mut c_void) -> bool {
    OPERATIONS.fetch_add(1, Ordering::Relaxed);
    false
}

/// The back ends in this build, each with the instruction sets and options it was compiled with.
pub fn features() -> &'static str {
    static FEATURES: LazyLock<String> = LazyLock::new(|| {
        backend();
        // SAFETY: the result is a C string that lasts until the next call, and this is the only one.
        let text = unsafe { CStr::from_ptr(sys::llama_print_system_info()) };
        text.to_string_lossy().replace(" = 1 |", "").replace(" :", ":").trim().to_owned()
    });
    &FEATURES
}
