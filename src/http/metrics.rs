//! Prometheus metrics: totals since the start, and the ledger as it is when they are scraped.

use std::borrow::Cow;
use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::protocol::{Ledger, SequenceState, Usage};

type Labelled<Metric> = Family<Vec<(&'static str, String)>, Metric>;

pub struct Metrics {
    requests: Labelled<Counter>,
    prompt_tokens: Labelled<Counter>,
    generated_tokens: Counter,
    lookups: Labelled<Counter>,
    parkings: Counter,
    queue: Histogram,
    first_token: Histogram,
    between_tokens: Histogram,
}

pub struct Snapshot {
    pub model: String,
    pub ledger: Option<Ledger>,
    pub cache_bytes: Option<u64>,
    pub in_flight: usize,
    pub restarts: u64,
}

impl Default for Metrics {
    fn default() -> Self {
        let seconds = |doublings| Histogram::new(exponential_buckets(0.002, 2.0, doublings));
        Self {
            requests: Family::default(),
            prompt_tokens: Family::default(),
            generated_tokens: Counter::default(),
            lookups: Family::default(),
            parkings: Counter::default(),
            queue: seconds(19),
            first_token: seconds(19),
            between_tokens: seconds(11),
        }
    }
}

impl Metrics {
    pub fn count_request(&self, outcome: &str) {
        self.requests.get_or_create(&label("outcome", outcome)).inc();
    }

    pub fn count_reply(&self, usage: &Usage) {
        let figures = &usage.figures;
        for (source, tokens) in [
            ("cache", usage.cached_tokens),
            ("computed", usage.prompt_tokens - usage.cached_tokens),
        ] {
            self.prompt_tokens.get_or_create(&label("source", source)).inc_by(tokens as u64);
        }
        let result = match (figures.cache_hit, figures.cache_disk_hit) {
            (false, _) => "miss",
            (true, false) => "memory",
            (true, true) => "disk",
        };
        self.lookups.get_or_create(&label("result", result)).inc();
        self.generated_tokens.inc_by(usage.completion_tokens as u64);
        self.parkings.inc_by(figures.times_parked as u64);
        self.queue.observe(figures.queue_ms / 1e3);
        if usage.completion_tokens > 0 {
            self.first_token.observe(figures.ttft_ms / 1e3);
        }
        if usage.completion_tokens > 1 {
            self.between_tokens.observe(figures.mean_inter_token_ms / 1e3);
        }
    }

    pub fn encode(&self, now: &Snapshot) -> String {
        let model = (Cow::from("model"), Cow::from(now.model.clone()));
        let mut registry = Registry::with_prefix_and_labels("longwick", [model].into_iter());
        registry.register(
            "requests",
            "Generation requests, by how they ended",
            self.requests.clone(),
        );
        registry.register(
            "prompt_tokens",
            "Prompt tokens, reused or computed",
            self.prompt_tokens.clone(),
        );
        registry.register("generated_tokens", "Tokens generated", self.generated_tokens.clone());
        registry.register(
            "cache_lookups",
            "Prompts, by where their prefix was found",
            self.lookups.clone(),
        );
        registry.register(
            "parkings",
            "Times that a sequence made way for others",
            self.parkings.clone(),
        );
        registry.register(
            "worker_restarts",
            "Worker processes that died",
            ConstCounter::new(now.restarts),
        );
        registry.register("queue_seconds", "Wait for a slot", self.queue.clone());
        registry.register(
            "time_to_first_token_seconds",
            "Wait for the first token",
            self.first_token.clone(),
        );
        registry.register(
            "inter_token_seconds",
            "A reply's mean time between tokens",
            self.between_tokens.clone(),
        );
        gauges(
            &mut registry,
            "requests_in_flight",
            "Requests running or waiting",
            [(vec![], now.in_flight as u64)],
        );
        gauges(
            &mut registry,
            "cache_bytes",
            "Size of the prompt cache on disk",
            now.cache_bytes.map(|bytes| (vec![], bytes)),
        );
        if let Some(ledger) = &now.ledger {
            register_ledger(&mut registry, ledger);
        }
        let mut out = String::new();
        text::encode(&mut out, &registry).expect("writing to a string cannot fail");
        out
    }
}

fn register_ledger(registry: &mut Registry, ledger: &Ledger) {
    let totals = [
        ("kv_used_bytes", "KV that sequences fill", ledger.kv_used_bytes),
        ("kv_allocated_bytes", "KV that is allocated", ledger.kv_allocated_bytes),
        ("kv_budget_bytes", "The most that KV may grow to", ledger.kv_budget_bytes),
        ("host_state_bytes", "Checkpoints and parked sequences in RAM", ledger.host_state_bytes),
    ];
    for (name, help, bytes) in totals {
        gauges(registry, name, help, [(vec![], bytes)]);
    }
    let states = [
        ("running", SequenceState::Running),
        ("idle", SequenceState::Idle),
        ("parked", SequenceState::Parked),
    ];
    let count =
        |state| ledger.sequences.iter().filter(|sequence| sequence.state == state).count() as u64;
    gauges(
        registry,
        "sequences",
        "Sequences, by state",
        states.map(|(name, state)| (label("state", name), count(state))),
    );
    let parts = ledger.devices.iter().flat_map(|device| {
        let parts = [
            ("weights", device.weights_bytes),
            ("compute", device.compute_bytes),
            ("kv", device.kv_bytes),
            ("draft", device.draft_bytes),
        ];
        parts.map(|(part, bytes)| {
            ([label("device", &device.name), label("part", part)].concat(), bytes)
        })
    });
    gauges(registry, "device_bytes", "Memory taken, by device and part", parts);
}

fn gauges(
    registry: &mut Registry,
    name: &str,
    help: &str,
    values: impl IntoIterator<Item = (Vec<(&'static str, String)>, u64)>,
) {
    let family = Labelled::<Gauge<u64, AtomicU64>>::default();
    for (labels, value) in values {
        family.get_or_create(&labels).set(value);
    }
    registry.register(name, help, family);
}

fn label(name: &'static str, value: &str) -> Vec<(&'static str, String)> {
    vec![(name, value.to_owned())]
}
