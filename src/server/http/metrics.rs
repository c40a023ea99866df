//! Totals of what has been served, for Prometheus.

use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::shared::protocol::{ExpertCache, Ledger, SequenceState, Usage};

type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

pub struct Metrics {
    requests: Counters,
    prompt_tokens: Counters,
    generated_tokens: Counters,
    draft_tokens: Counters,
    lookups: Counters,
    preemptions: Counters,
    phases: Family<Labels, Counter<f64, AtomicU64>>,
    queue: Histograms,
    first_token: Histograms,
    between_tokens: Histograms,
}

/// One model, as it is when the metrics are scraped.
pub struct Snapshot {
    pub name: String,
    pub ledger: Option<Ledger>,
    pub in_flight: usize,
    pub restarts: u64,
}

impl Metrics {
    pub fn new() -> Self {
        let seconds = || {
            Histograms::new_with_constructor(|| Histogram::new(exponential_buckets(0.002, 2.0, 19)))
        };
        let [requests, prompt_tokens, generated_tokens, draft_tokens, lookups, preemptions] =
            Default::default();
        let queue = seconds();
        let first_token = seconds();
        let between_tokens = seconds();
        Self {
            requests,
            prompt_tokens,
            generated_tokens,
            draft_tokens,
            lookups,
            preemptions,
            phases: Family::default(),
            queue,
            first_token,
            between_tokens,
        }
    }

    pub fn count_request(&self, model: &str, outcome: &str) {
        self.requests.get_or_create(&labels(model, &[("outcome", outcome)])).inc();
    }

    pub fn count_reply(&self, model: &str, usage: &Usage) {
        let stats = &usage.stats;
        let found = match (stats.cache_hit, stats.cache_disk_hit) {
            (false, _) => "miss",
            (true, false) => "memory",
            (true, true) => "disk",
        };
        let counts: [(_, &[_], _); 7] = [
            (&self.prompt_tokens, &[("source", "cache")], usage.cached_tokens),
            (
                &self.prompt_tokens,
                &[("source", "computed")],
                usage.prompt_tokens - usage.cached_tokens,
            ),
            (&self.generated_tokens, &[], usage.completion_tokens),
            (&self.draft_tokens, &[("result", "accepted")], usage.draft_tokens_accepted),
            (
                &self.draft_tokens,
                &[("result", "rejected")],
                usage.draft_tokens - usage.draft_tokens_accepted,
            ),
            (&self.lookups, &[("result", found)], 1),
            (&self.preemptions, &[], stats.times_preempted),
        ];
        for (counters, more, count) in counts {
            counters.get_or_create(&labels(model, more)).inc_by(count as u64);
        }
        let mut phases = stats.prefill_phases;
        phases.add(&stats.decode_phases);
        for (phase, millis) in [
            ("queue", stats.queue_ms),
            ("host", phases.host_ms),
            ("device", phases.device_ms),
            ("copies", phases.copies_ms + stats.cache_restore_ms),
        ] {
            self.phases.get_or_create(&labels(model, &[("phase", phase)])).inc_by(millis / 1e3);
        }
        // A wait before the nth token exists only if the reply had that many.
        let waits = [
            (&self.queue, stats.queue_ms),
            (&self.first_token, stats.ttft_ms),
            (&self.between_tokens, stats.mean_inter_token_ms),
        ];
        for (histograms, millis) in waits.into_iter().take(usage.completion_tokens + 1) {
            histograms.get_or_create(&labels(model, &[])).observe(millis / 1e3);
        }
    }

    /// `cache_bytes` are those that the disk holds, and those that it has been given in all.
    pub fn encode(&self, models: &[Snapshot], cache_bytes: Option<[u64; 2]>) -> String {
        let mut registry = Registry::with_prefix("longwick");
        let restarts = Counters::default();
        for model in models {
            restarts.get_or_create(&labels(&model.name, &[])).inc_by(model.restarts);
        }
        for (name, help, counters) in [
            ("requests", "Requests, by how they ended", &self.requests),
            ("prompt_tokens", "Prompt tokens, reused or computed", &self.prompt_tokens),
            ("generated_tokens", "Tokens generated", &self.generated_tokens),
            ("draft_tokens", "Tokens drafted", &self.draft_tokens),
            ("cache_lookups", "Prompts, by where their prefix was found", &self.lookups),
            ("parkings", "Times that a sequence made way for others", &self.preemptions),
            ("worker_restarts", "Worker processes that died", &restarts),
        ] {
            registry.register(name, help, counters.clone());
        }
        registry.register(
            "phase_seconds",
            "The time of all replies, by phase",
            self.phases.clone(),
        );
        for (name, help, histograms) in [
            ("queue_seconds", "Wait for a slot", &self.queue),
            ("time_to_first_token_seconds", "Wait for the first token", &self.first_token),
            ("inter_token_seconds", "A reply's mean time between tokens", &self.between_tokens),
        ] {
            registry.register(name, help, histograms.clone());
        }
        let in_flight =
            models.iter().map(|model| (labels(&model.name, &[]), model.in_flight as u64));
        gauges(&mut registry, "requests_in_flight", "Requests running or waiting", in_flight);
        gauges(
            &mut registry,
            "cache_bytes",
            "Size of the prompt cache on disk",
            cache_bytes.map(|[used, _]| (vec![], used)),
        );
        gauges(
            &mut registry,
            "cache_written_bytes",
            "KV that has ever been written to the prompt cache",
            cache_bytes.map(|[_, written]| (vec![], written)),
        );
        let ledgers: Vec<_> = models
            .iter()
            .filter_map(|model| Some((model.name.as_str(), model.ledger.as_ref()?)))
            .collect();
        register_ledgers(&mut registry, &ledgers);
        register_expert_caches(&mut registry, &ledgers);

        let mut out = String::new();
        text::encode(&mut out, &registry).expect("writing to a string cannot fail");
        out
    }
}

fn register_ledgers(registry: &mut Registry, ledgers: &[(&str, &Ledger)]) {
    let mut total = |name, help, bytes: fn(&Ledger) -> u64| {
        gauges(
            registry,
            name,
            help,
            ledgers.iter().map(|(model, ledger)| (labels(model, &[]), bytes(ledger))),
        );
    };
    total("kv_used_bytes", "KV that sequences fill", |ledger| ledger.kv_used_bytes);
    total("kv_allocated_bytes", "KV that is allocated", |ledger| ledger.kv_allocated_bytes);
    total("kv_budget_bytes", "The most that KV may grow to", |ledger| ledger.kv_budget_bytes);
    total("host_state_bytes", "Checkpoints and preempted sequences in RAM", |ledger| {
        ledger.host_state_bytes
    });

    let mut sequences = Vec::new();
    let mut parts = Vec::new();
    for (model, ledger) in ledgers {
        for (name, state) in [
            ("running", SequenceState::Running),
            ("idle", SequenceState::Idle),
            ("parked", SequenceState::Preempted),
        ] {
            let count = ledger.sequences.iter().filter(|sequence| sequence.state == state).count();
            sequences.push((labels(model, &[("state", name)]), count as u64));
        }
        for device in &ledger.devices {
            for (part, bytes) in [
                ("weights", device.weights_bytes),
                ("compute", device.compute_bytes),
                ("kv", device.kv_bytes),
                ("draft", device.draft_bytes),
                ("overhead", device.overhead_bytes),
                ("expert_cache", device.expert_cache_bytes),
            ] {
                parts.push((labels(model, &[("device", &device.name), ("part", part)]), bytes));
            }
        }
    }
    gauges(registry, "sequences", "Sequences, by state", sequences);
    gauges(registry, "device_bytes", "Memory taken, by device and part", parts);
}

fn register_expert_caches(registry: &mut Registry, ledgers: &[(&str, &Ledger)]) {
    let values = |figure: fn(ExpertCache) -> u64| {
        ledgers.iter().filter_map(move |(model, ledger)| {
            Some((labels(model, &[]), figure(ledger.expert_cache?)))
        })
    };
    gauges(
        registry,
        "expert_cache_bytes",
        "Memory that is lent to experts",
        values(|cache| cache.bytes),
    );
    gauges(
        registry,
        "expert_cache_expert_bytes",
        "All experts that lie in RAM",
        values(|cache| cache.expert_bytes),
    );
    for (name, help, values) in [
        ("expert_cache_lookups", "Experts that steps have needed", values(|cache| cache.lookups)),
        ("expert_cache_hits", "Those that were on the card", values(|cache| cache.hits)),
        (
            "expert_cache_uploaded_bytes",
            "Experts sent to the card",
            values(|cache| cache.uploaded_bytes),
        ),
    ] {
        let counters = Counters::default();
        values.for_each(|(labels, value)| _ = counters.get_or_create(&labels).inc_by(value));
        registry.register(name, help, counters);
    }
}

fn gauges(
    registry: &mut Registry,
    name: &str,
    help: &str,
    values: impl IntoIterator<Item = (Labels, u64)>,
) {
    let family = Family::<Labels, Gauge<u64, AtomicU64>>::default();
    for (labels, value) in values {
        family.get_or_create(&labels).set(value);
    }
    registry.register(name, help, family);
}

fn labels(model: &str, more: &[(&'static str, &str)]) -> Labels {
    [("model", model)].iter().chain(more).map(|&(name, value)| (name, value.to_owned())).collect()
}
