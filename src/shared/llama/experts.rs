//! The cache of experts, as the engine drives it. `shim/expert_cache.h` has the idea.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use tracing::info;

use super::attachments::TakenExperts;
use super::backend::explained;
use super::{Context, ExpertCaching, Model, shim, threads};
use crate::shared::protocol::ExpertCache;

impl Model {
    /// Has each card compute the experts of its layers that lie in RAM, and keep some of them. This
    /// must come before any context, and those must all be made on this thread.
    pub fn cache_experts(&mut self, caching: ExpertCaching, threads: usize) -> Result<()> {
        let settings = shim::lw_expert_settings {
            most_bytes: caching.most_bytes.unwrap_or(u64::MAX),
            is_forced: caching.most_bytes.is_some(),
            kept_free_share: caching.kept_free_share,
            threads: threads::up_to(threads as i32),
        };
        let model = self.as_ptr();
        self.experts = Some(TakenExperts(model));
        // SAFETY: the model is alive, and `&mut` shows that it has no context.
        explained(|| unsafe { shim::lw_experts_take(model, settings) }.then_some(()))
    }
}

impl Context {
    /// `None` unless a card computes experts that lie in RAM.
    pub fn expert_cache(&self) -> Option<ExpertCache> {
        let taken = self.model.experts.as_ref()?;
        // SAFETY: the model is alive, and a context is on the thread that changes these figures.
        let shim::lw_expert_figures { bytes, expert_bytes, lookups, hits, uploaded_bytes, pays } =
            unsafe { shim::lw_experts_figures(taken.0) };
        let figures = ExpertCache { bytes, expert_bytes, lookups, hits, uploaded_bytes, pays };
        (expert_bytes > 0).then_some(figures)
    }

    pub fn tend_experts(&mut self, may_grow: bool) {
        thread_local!(static HAS_PAID: Cell<bool> = const { Cell::new(true) });
        let Some(ExpertCache { pays, .. }) = self.expert_cache() else { return };
        match (HAS_PAID.replace(pays), pays) {
            (true, false) => {
                info!("replies now do without the cache of experts, which is slower here")
            }
            (false, true) => info!("replies use the cache of experts again"),
            _ => {}
        }
        // SAFETY: the model is alive, and this is its thread.
        unsafe { shim::lw_experts_tend(self.model.as_ptr(), may_grow) }
    }

    pub fn release_experts(&mut self, pause: Duration) -> bool {
        // SAFETY: the model is alive, and this is its thread.
        unsafe { shim::lw_experts_release(self.model.as_ptr(), pause.as_micros() as i64) }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::path::Path;

    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;
    use serde::Deserialize;

    use super::*;

    /// One layer's choices, token by token.
    type Choices = Vec<Vec<i32>>;

    #[derive(Deserialize)]
    struct Routing {
        layers: usize,
        experts: usize,
        prompt: Vec<Choices>,
        reply: Vec<Choices>,
    }

    fn hits(tokens: &Choices, experts: usize, slots: usize) -> usize {
        let all = tokens.concat();
        let used = tokens[0].len();
        // SAFETY: it has `used` experts for each token, and each is below `experts`.
        unsafe {
            shim::lw_replay_routing(all.as_ptr(), tokens.len(), used, experts as i32, slots as i32)
        }
    }

    /// It looks up all of a token's experts before it evicts any.
    fn hits_of_lru(tokens: &Choices, slots: usize) -> usize {
        let mut held: Vec<i32> = Vec::new();
        let mut hits = 0;
        for chosen in tokens {
            hits += chosen.iter().filter(|expert| held.contains(expert)).count();
            held.retain(|expert| !chosen.contains(expert));
            held.splice(0..0, chosen.iter().copied());
            held.truncate(slots);
        }
        hits
    }

    #[test]
    fn on_the_routing_of_real_models_it_hits_as_often_as_lru_at_every_size() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/routing");
        for name in ["qwen3-30b-a3b.json", "gemma-4-26b-a4b.json"] {
            let Ok(text) = std::fs::read_to_string(folder.join(name)) else {
                // The test harness would swallow `eprintln!`.
                let notice = format!("skipped: {name} is not in {}\n", folder.display());
                return std::io::stderr().write_all(notice.as_bytes()).unwrap();
            };
            let Routing { layers, experts, prompt, reply } = serde_json::from_str(&text).unwrap();
            // In a prompt, the last layer may have only the last token.
            let of_layer = |at: usize| {
                prompt
                    .iter()
                    .chain(&reply)
                    .map(|token| token[at].clone())
                    .filter(|chosen| !chosen.is_empty())
                    .collect()
            };
            let layers: Vec<Choices> = (0..layers).map(of_layer).collect();
            for slots in layers[0][0].len()..=experts {
                let own: usize = layers.iter().map(|tokens| hits(tokens, experts, slots)).sum();
                let lru: usize = layers.iter().map(|tokens| hits_of_lru(tokens, slots)).sum();
                assert!(own >= lru, "{name} with {slots} slots: {own} against {lru}");
            }
        }
    }

    #[test]
    fn it_follows_a_change_of_topic_and_keeps_its_favourites_through_strays() {
        for seed in 0..20 {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            let mut tokens = Choices::new();
            for topic in 0..4 {
                let favourites: Vec<i32> = (12 * topic..12 * topic + 12).collect();
                for _ in 0..200 {
                    let mut chosen: Vec<_> = favourites.sample(&mut random, 3).copied().collect();
                    chosen.push(random.random_range(48..256));
                    tokens.push(chosen);
                }
            }
            let own = hits(&tokens, 256, 16);
            assert!(own > hits_of_lru(&tokens, 16) && own > 3 * 800 * 9 / 10, "seed {seed}: {own}");
        }
    }
}
