//! Declarations of the C++ functions that build.rs compiles.

use std::ffi::{c_char, c_void};

use llama_cpp_sys_2::{
    ggml_backend_device, ggml_backend_reg, ggml_threadpool, llama_context, llama_model,
    llama_sampler, llama_vocab,
};

type Reply = unsafe extern "C" fn(target: *mut c_void, text: *const u8, size: usize);
type UsageReport = unsafe extern "C" fn(
    target: *mut c_void,
    device: *const c_char,
    weights: usize,
    kv: usize,
    rows: usize,
    compute: usize,
);

unsafe extern "C" {
    pub fn lw_template_new(
        model: *const llama_model,
        source: *const c_char,
        reply: Reply,
        target: *mut c_void,
    ) -> *mut c_void;
    pub fn lw_template_free(templates: *mut c_void);
    pub fn lw_template_render(
        templates: *mut c_void,
        request: *const c_char,
        reply: Reply,
        target: *mut c_void,
    ) -> bool;
    pub fn lw_template_derive(
        templates: *mut c_void,
        request: *const c_char,
        reply: Reply,
        target: *mut c_void,
    ) -> bool;

    pub fn lw_parser_new(
        format: i32,
        rules: *const c_char,
        opening: *const c_char,
        reply: Reply,
        target: *mut c_void,
    ) -> *mut c_void;
    pub fn lw_parser_free(parser: *mut c_void);
    pub fn lw_parser_parse(
        parser: *const c_void,
        text: *const u8,
        size: usize,
        is_partial: bool,
        reply: Reply,
        target: *mut c_void,
    ) -> bool;

    pub fn lw_schema_to_grammar(schema: *const c_char, reply: Reply, target: *mut c_void) -> bool;
    pub fn lw_grammar_new(
        vocab: *const llama_vocab,
        rules: *const c_char,
        patterns: *const *const c_char,
        pattern_count: usize,
        tokens: *const i32,
        token_count: usize,
    ) -> *mut llama_sampler;
    pub fn lw_grammar_accept(grammar: *mut llama_sampler, token: i32) -> bool;

    pub fn lw_memory_layout(context: *const llama_context) -> i32;
    pub fn lw_short_rope_cells(model: *const llama_model) -> u32;
    pub fn lw_memory_usage(context: *const llama_context, report: UsageReport, target: *mut c_void);
    pub fn lw_weights_read(model: *const llama_model, report: UsageReport, target: *mut c_void);
    pub fn lw_rows_used(context: *const llama_context) -> u32;
    pub fn lw_rows_share(context: *mut llama_context, from: i32, to: i32, end: i32);
    pub fn lw_rows_truncate(context: *mut llama_context, sequence: i32, end: i32);
    pub fn lw_rows_save(
        context: *mut llama_context,
        sequence: i32,
        start: i32,
        end: i32,
        out: *mut u8,
        capacity: usize,
    ) -> usize;
    pub fn lw_rows_load(
        context: *mut llama_context,
        sequence: i32,
        start: i32,
        end: i32,
        data: *const u8,
        size: usize,
    ) -> bool;

    pub fn lw_imagine_gpu(name: *const c_char, bytes: usize);

    pub fn ggml_backend_rpc_add_server(endpoint: *const c_char) -> *mut ggml_backend_reg;
    pub fn ggml_backend_rpc_start_server(
        endpoint: *const c_char,
        cache_dir: *const c_char,
        threads: usize,
        device_count: usize,
        devices: *mut *mut ggml_backend_device,
    );

    pub fn lw_bandwidth(device: *mut ggml_backend_device, bytes: usize, threads: i32) -> f64;

    pub fn lw_threads(count: i32) -> *mut ggml_threadpool;

    pub fn lw_vocabularies_match(target: *const llama_model, draft: *const llama_model) -> bool;
    pub fn lw_head_new(
        target: *mut llama_context,
        head: *mut llama_context,
        longest: i32,
    ) -> *mut c_void;
    pub fn lw_head_free(head: *mut c_void);
    pub fn lw_head_clear(head: *mut c_void, sequence: i32);
    pub fn lw_head_keep(head: *mut c_void, sequence: i32, kept: i32);
    pub fn lw_head_follow(
        head: *mut c_void,
        tokens: *const i32,
        positions: *const i32,
        sequences: *const i32,
        count: usize,
    ) -> bool;
    pub fn lw_head_draft(
        head: *mut c_void,
        tokens: *const i32,
        positions: *const i32,
        sequences: *const i32,
        count: usize,
        length: i32,
        out: *mut i32,
    );
}

/// Runs a shim function that answers through a callback, and returns its result and its answer.
pub fn with_reply<T>(call: impl FnOnce(Reply, *mut c_void) -> T) -> (T, String) {
    unsafe extern "C" fn store(target: *mut c_void, text: *const u8, size: usize) {
        // SAFETY: `target` is the string below, and the shim passes `size` readable bytes.
        let (target, text) =
            unsafe { (&mut *target.cast::<String>(), std::slice::from_raw_parts(text, size)) };
        *target = String::from_utf8_lossy(text).into_owned();
    }
    let mut answer = String::new();
    let result = call(store, (&raw mut answer).cast());
    (result, answer)
}

/// For a shim function that returns whether its answer is a result or the reason for a failure.
pub fn ask(call: impl FnOnce(Reply, *mut c_void) -> bool) -> anyhow::Result<String> {
    let (is_result, answer) = with_reply(call);
    // Jinja errors quote the template first and end with the reason.
    anyhow::ensure!(is_result, "{}", answer.trim().lines().last().unwrap_or_default());
    Ok(answer)
}
