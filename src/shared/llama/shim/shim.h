// Every function of the shim. The C++ files include this, and build.rs makes Rust's declarations
// from it, so the two sides cannot disagree. No exception leaves any of them.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define LW_NOEXCEPT noexcept
extern "C" {
#else
#define LW_NOEXCEPT
#endif

struct ggml_backend;
struct ggml_backend_device;
struct ggml_backend_reg;
struct ggml_tensor;
struct ggml_threadpool;
struct llama_adapter_lora;
struct llama_batch;
struct llama_context;
struct llama_context_params;
struct llama_model;
struct llama_model_params;

struct lw_head;
struct lw_saved;

// Hands a string to Rust, which copies it. A function that also returns a bool replies with its
// result or, if that is false, with the reason for its failure.
typedef void (*lw_reply)(void *target, const char *text, size_t size);

// evo2.cpp. Without a kernel, the CPU computes that filter in ggml's operations.
typedef void (*lw_kernel)(struct ggml_tensor *result, int rank, int size, void *unused);
struct lw_filter_kernels {
    lw_kernel convolve;
    lw_kernel recur;
};
struct llama_model *lw_load_evo2(const char *path, const struct llama_model_params *params,
                                 struct lw_filter_kernels kernels) LW_NOEXCEPT;

// grammar.cpp
enum lw_symbol_kind {
    LW_RULE_END,
    LW_ALTERNATIVE,
    LW_RULE,
    LW_CLASS,
    LW_NEGATED_CLASS,
    LW_RANGE_END,
    LW_CLASS_MEMBER,
    LW_ANY_CHARACTER,
    LW_TOKEN,
    LW_NEGATED_TOKEN,
};
typedef void (*lw_symbol_report)(void *target, enum lw_symbol_kind kind, uint32_t value);
bool lw_grammar_parse(const struct llama_model *model, const char *text, lw_symbol_report report,
                      void *symbols, lw_reply reply, void *target) LW_NOEXCEPT;

// memory.cpp
enum lw_layout { LW_PLAIN, LW_WINDOWED, LW_SPLIT, LW_RECURRENT, LW_OPAQUE };
enum lw_memory_class { LW_USUAL_CLASS, LW_INDEXED_CLASS, LW_UNKNOWN_CLASS };
struct lw_usage {
    size_t weights;
    size_t kv;
    // The part of `kv` that is rows.
    size_t rows;
    size_t compute;
    size_t overhead;
    // A part of `overhead`.
    size_t reserve;
    size_t expert_cache;
    // The experts in RAM that the device computes, and may cache.
    size_t experts;
};
typedef void (*lw_usage_report)(void *target, const char *device, struct lw_usage usage);
enum lw_layout lw_memory_layout(const struct llama_context *context) LW_NOEXCEPT;
enum lw_memory_class lw_class_of_memory(const struct llama_context *context) LW_NOEXCEPT;
size_t lw_max_cells(const struct llama_context *context) LW_NOEXCEPT;
uint32_t lw_max_outputs(const struct llama_context *context) LW_NOEXCEPT;
bool lw_is_causal(const struct llama_model *model) LW_NOEXCEPT;
uint32_t lw_learned_positions(const struct llama_model *model) LW_NOEXCEPT;
uint32_t lw_short_rope_cells(const struct llama_model *model) LW_NOEXCEPT;
void lw_memory_usage(const struct llama_context *context, lw_usage_report report,
                     void *target) LW_NOEXCEPT;
void lw_weights_read(const struct llama_model *model, lw_usage_report report,
                     void *target) LW_NOEXCEPT;

// state.cpp. A function for rows needs a layout that has them, or that has that window.
enum lw_cache { LW_ROWS, LW_WINDOW };
// The KV of a head, which goes wherever its target's rows go. Without a context there is none.
struct lw_head_rows {
    struct llama_context *context;
    // Its row for a token is so many positions before that.
    int32_t lag;
    size_t row_bytes;
    // Saved rows of a head with other weights are passed over.
    uint64_t identity;
};
#define LW_HEAD_ROWS_MAGIC 0x44414548
struct lw_span {
    int32_t sequence;
    int32_t start;
    int32_t end;
};
uint32_t lw_rows_used(const struct llama_context *context) LW_NOEXCEPT;
void lw_rows_share(struct llama_context *context, int32_t from, int32_t to,
                   int32_t end) LW_NOEXCEPT;
void lw_rows_keep(struct llama_context *context, enum lw_cache which,
                  struct lw_span span) LW_NOEXCEPT;
bool lw_truncate(struct llama_context *context, int32_t sequence, int32_t length) LW_NOEXCEPT;
struct lw_saved *lw_rows_save(struct llama_context *context, enum lw_cache which,
                              struct lw_span span, struct lw_head_rows head) LW_NOEXCEPT;
bool lw_rows_load(struct llama_context *context, enum lw_cache which, struct lw_span span,
                  struct lw_head_rows head, const uint8_t *data, size_t size) LW_NOEXCEPT;
struct lw_saved *lw_checkpoint_save(struct llama_context *context, int32_t sequence) LW_NOEXCEPT;
bool lw_checkpoint_load(struct llama_context *context, int32_t sequence, const uint8_t *data,
                        size_t size) LW_NOEXCEPT;
bool lw_downloads_state(const struct llama_context *context) LW_NOEXCEPT;
size_t lw_state_bytes(struct llama_context *context, int32_t sequence) LW_NOEXCEPT;

// downloads.cpp. Any thread may call these.
size_t lw_saved_size(const struct lw_saved *saved) LW_NOEXCEPT;
bool lw_saved_is_read(const struct lw_saved *saved) LW_NOEXCEPT;
bool lw_saved_is_finished(const struct lw_saved *saved) LW_NOEXCEPT;
void lw_saved_wait_until_read(const struct lw_saved *saved) LW_NOEXCEPT;
const uint8_t *lw_saved_bytes(const struct lw_saved *saved) LW_NOEXCEPT;
void lw_saved_free(struct lw_saved *saved) LW_NOEXCEPT;

// companion.cpp
void lw_adopt(struct llama_context *context, bool is_in_base_tier) LW_NOEXCEPT;
void lw_add_shortlist(struct llama_context *context) LW_NOEXCEPT;
void lw_prepare_to_serve(struct llama_context *context) LW_NOEXCEPT;
void lw_free(struct llama_context *context) LW_NOEXCEPT;
void lw_release_compute(struct llama_context *context) LW_NOEXCEPT;
bool lw_reserve_compute(struct llama_context *context) LW_NOEXCEPT;
void lw_reserve_tape(struct llama_context *context) LW_NOEXCEPT;
int32_t lw_unsupported_head(const struct llama_context *context) LW_NOEXCEPT;

// step.cpp
enum { LW_SHORTLIST_LENGTH = 64 };
struct lw_candidate {
    int32_t token;
    float logit;
};
int32_t lw_launch(struct llama_context *context, const struct llama_batch *batch,
                  const int32_t *sequences, bool shortlists) LW_NOEXCEPT;
void lw_add_tape(struct llama_context *context) LW_NOEXCEPT;
int32_t lw_tape_room(const struct llama_context *context, const int32_t *sequences,
                     size_t count) LW_NOEXCEPT;
void lw_tape_next_step(struct llama_context *context) LW_NOEXCEPT;
bool lw_tape_replay(struct llama_context *context, int32_t sequence, int32_t tokens) LW_NOEXCEPT;
bool lw_launches_at_once(const struct llama_context *context) LW_NOEXCEPT;
bool lw_shortlist(const struct llama_context *context, int32_t index,
                  struct lw_candidate *candidates) LW_NOEXCEPT;
const float *lw_logits(struct llama_context *context, int32_t index) LW_NOEXCEPT;

// refusals.cpp
void lw_watch_allocators(void) LW_NOEXCEPT;
void lw_forget_refusals(void) LW_NOEXCEPT;
bool lw_was_refused(void) LW_NOEXCEPT;

// streams.cpp
struct lw_times {
    int64_t gpu_us;
    int64_t cpu_us;
    // Since a card was given the work that has not been waited for yet.
    int64_t pending_us;
};
void lw_watch_streams(void) LW_NOEXCEPT;
struct lw_times lw_device_times(void) LW_NOEXCEPT;

// packing.cpp and transfers.cpp
struct lw_copies {
    uint64_t count;
    uint64_t bytes;
};
bool lw_is_scattered(struct llama_context *context, const int32_t *running, size_t count,
                     uint32_t incoming) LW_NOEXCEPT;
bool lw_pack(struct llama_context *context, const int32_t *running, size_t count, uint32_t incoming,
             size_t max_bytes) LW_NOEXCEPT;
struct lw_copies lw_device_copies(void) LW_NOEXCEPT;

// resize.cpp
enum lw_resizing { LW_UNFINISHED, LW_RESIZED, LW_REFUSED };
enum lw_resizing lw_resize(struct llama_context *context, const struct llama_context_params *params,
                           size_t max_bytes) LW_NOEXCEPT;
bool lw_overlaps_passes(const struct llama_context *context) LW_NOEXCEPT;
void lw_overlap_passes(struct llama_context *context, bool overlaps) LW_NOEXCEPT;
void lw_forget_graphs(struct llama_context *context) LW_NOEXCEPT;

// head.cpp and head_drivers.cpp
bool lw_head_reads_layers_of(const struct llama_model *head,
                             const struct llama_model *target) LW_NOEXCEPT;
bool lw_is_plain_dflash(const struct llama_model *head) LW_NOEXCEPT;
bool lw_vocabularies_match(const struct llama_model *target,
                           const struct llama_model *draft) LW_NOEXCEPT;
struct lw_head *lw_head_new(struct llama_context *target, struct llama_context *head,
                            int32_t sequences, int32_t longest) LW_NOEXCEPT;
void lw_head_free(struct lw_head *head) LW_NOEXCEPT;
void lw_head_refit(struct lw_head *head) LW_NOEXCEPT;
struct lw_head_rows lw_head_own_rows(const struct lw_head *head) LW_NOEXCEPT;
void lw_head_truncate(struct lw_head *head, int32_t sequence, int32_t length) LW_NOEXCEPT;
void lw_head_keep(struct lw_head *head, int32_t sequence, int32_t length, int32_t kept) LW_NOEXCEPT;
bool lw_head_follow(struct lw_head *head, const int32_t *tokens, const int32_t *positions,
                    const int32_t *sequences, size_t count) LW_NOEXCEPT;
bool lw_head_pass(struct lw_head *head, const int32_t *tokens, const int32_t *positions,
                  const int32_t *sequences, size_t count, int32_t pass, int32_t length,
                  bool is_narrow, int32_t *rows) LW_NOEXCEPT;
size_t lw_head_longest(const struct lw_head *head, size_t sequences) LW_NOEXCEPT;
void lw_head_add_vocabulary(struct lw_head *head) LW_NOEXCEPT;
size_t lw_head_vocabulary_rows(const struct lw_head *head) LW_NOEXCEPT;
void lw_head_put(struct lw_head *head, size_t row, int32_t token) LW_NOEXCEPT;
bool lw_head_can_narrow(const struct lw_head *head, size_t sequences) LW_NOEXCEPT;
void lw_head_shortlist(const struct lw_head *head, size_t row,
                       struct lw_candidate *candidates) LW_NOEXCEPT;

// inputs.cpp
struct lw_classifier {
    bool has_pooler;
    bool has_output;
    bool has_segments;
};
struct lw_classifier lw_classifier_of(const struct llama_model *model) LW_NOEXCEPT;
void lw_embed_token(const struct llama_model *model, int32_t token, bool is_second,
                    float *out) LW_NOEXCEPT;
void lw_use_adapter(struct llama_context *context, struct llama_adapter_lora *adapter) LW_NOEXCEPT;

// images.cpp
struct lw_projector_needs {
    size_t bytes;
    int32_t longest_tile;
    bool is_causal;
};
struct lw_projector_needs lw_projector_needs_of(const char *path) LW_NOEXCEPT;
int32_t lw_launch_turned(struct llama_context *context, const struct llama_batch *batch,
                         const int32_t *sequences, bool shortlists,
                         const int32_t *angles) LW_NOEXCEPT;

// operations.cpp. A hook returns false to leave the operation to ggml.
struct lw_operations {
    bool (*plan)(const struct ggml_tensor *operation, size_t *shared_bytes);
    bool (*compute)(const struct ggml_tensor *operation, struct ggml_threadpool *pool, int32_t rank,
                    int32_t size, void *shared);
};
void lw_claim_operations(struct lw_operations hooks, bool has_products) LW_NOEXCEPT;

// threads.cpp
struct lw_threads {
    int32_t wanted;
    int32_t (*usable)(int32_t wanted, int64_t rested_us);
    void (*choose_cpus)(int32_t threads, bool *are_chosen, size_t count);
    bool (*count_progress)(void *nothing);
};
void lw_give_threads(struct ggml_backend *backend, struct lw_threads threads) LW_NOEXCEPT;
void lw_use_threads(struct llama_context *context, struct lw_threads threads) LW_NOEXCEPT;
int32_t lw_physical_cores(void) LW_NOEXCEPT;

// experts.cpp
struct lw_expert_settings {
    uint64_t most_bytes;
    // It is used even where it is measured not to pay.
    bool is_forced;
    // Of each card.
    double kept_free_share;
    struct lw_threads threads;
};
struct lw_expert_figures {
    uint64_t bytes;
    uint64_t expert_bytes;
    uint64_t lookups;
    uint64_t hits;
    uint64_t uploaded_bytes;
    bool pays;
};
bool lw_experts_take(struct llama_model *model, struct lw_expert_settings settings) LW_NOEXCEPT;
void lw_experts_free(const struct llama_model *model) LW_NOEXCEPT;
void lw_experts_tend(const struct llama_model *model, bool may_grow) LW_NOEXCEPT;
bool lw_experts_release(const struct llama_model *model, int64_t pause_us) LW_NOEXCEPT;
struct lw_expert_figures lw_experts_figures(const struct llama_model *model) LW_NOEXCEPT;

// expert_residents.cpp
size_t lw_replay_routing(const int32_t *chosen, size_t tokens, size_t used, int32_t experts,
                         int32_t slots) LW_NOEXCEPT;

// bandwidth.cpp and dry_run.cpp
double lw_bandwidth(struct ggml_backend_device *device, size_t bytes, int32_t threads) LW_NOEXCEPT;
struct llama_context *lw_dry_context(struct llama_model *model,
                                     const struct llama_context_params *params) LW_NOEXCEPT;
void lw_imagine_gpu(const char *name, size_t bytes) LW_NOEXCEPT;

// ggml's own, which the sys crate leaves out. threads.cpp and operations.cpp hold them to its
// headers.
void ggml_barrier(struct ggml_threadpool *pool);
struct ggml_backend_reg *ggml_backend_rpc_add_server(const char *endpoint);
void ggml_backend_rpc_start_server(const char *endpoint, const char *cache_dir, size_t threads,
                                   size_t device_count, struct ggml_backend_device **devices);

#ifdef __cplusplus
}
#endif
