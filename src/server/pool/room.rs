//! One ledger for all models: who holds what of each device, and who gives way when it is short.
//!
//! A model is promised its weights, and a context if a flag has asked for one. Any other KV is lent:
//! when a model wants room, the others give back their caches of experts, and then the KV of their
//! idle conversations. If that is not enough, the one that has been idle longest is unloaded.

use std::sync::Arc;

use super::{Pool, Served, Worker};
use crate::shared::protocol::{Claim, Command, DeviceUsage, Ledger};

impl Pool {
    /// Those of every loaded model but this one.
    pub(super) async fn claims_beside(&self, model: &Served) -> Vec<Claim> {
        let mut claims = Vec::new();
        for (other, ledger) in self.ledgers_beside(model).await {
            let mut promised = other.info().map(|info| info.promised.clone()).unwrap_or_default();
            claims.extend(ledger.devices.iter().map(|held| {
                Claim {
                    device: held.name.clone(),
                    held_bytes: held.total_bytes() + held.expert_cache_bytes,
                    promised_bytes: DeviceUsage::named(&mut promised, &held.name)
                        .total_bytes()
                        .max(held.total_bytes() + held.expert_cache_bytes),
                }
            }));
        }
        claims
    }

    /// Takes one more measure to free memory for `model`. Returns false if none is left. A model
    /// that has requests is unloaded only if it `may_wait` for them.
    pub(super) async fn make_room_for(&self, model: &Served, may_wait: bool) -> bool {
        let mut others = self.loaded_beside(model);
        others.sort_by_cached_key(|(other, _)| (other.is_busy(), other.state().last_used));
        for (other, worker) in &others {
            let has_experts = async || {
                let cache = worker.ledger().await.and_then(|ledger| ledger.expert_cache);
                cache.is_some_and(|cache| cache.bytes > 0)
            };
            if (!other.is_busy() || has_experts().await) && worker.give_back().await {
                return true;
            }
        }
        others.retain(|(other, _)| may_wait || !other.is_busy());
        let Some((least_used, _)) = others.first() else { return false };
        least_used.unload(&format!("to make room for {}", model.name)).await;
        true
    }

    /// For as long as the worker runs.
    pub(super) async fn answer_wants(self: Arc<Self>, model: Arc<Served>, worker: Arc<Worker>) {
        while worker.wait_for_want_of_room().await {
            // Another model's requests may be waiting for this one's memory in turn.
            let was_made = self.make_room_for(&model, false).await;
            self.tell_of_neighbours(&model).await;
            worker.tell(&Command::RoomWasMade(was_made));
        }
    }

    /// Only the server knows what is left of `--ram-budget`, and of a GPU that does not count what
    /// other processes hold.
    pub(super) async fn tell_of_neighbours(&self, model: &Served) {
        let has_to_know = model.settings.ram_budget_bytes.is_some()
            || model.info().is_some_and(|info| info.is_blind_to_neighbours);
        if has_to_know
            && self.models().len() > 1
            && let Some(worker) = model.worker()
        {
            worker.tell(&Command::Neighbours(self.claims_beside(model).await));
        }
    }

    async fn ledgers_beside(&self, model: &Served) -> Vec<(Arc<Served>, Ledger)> {
        let mut ledgers = Vec::new();
        for (other, worker) in self.loaded_beside(model) {
            ledgers.extend(worker.ledger().await.map(|ledger| (other, ledger)));
        }
        ledgers
    }

    fn loaded_beside(&self, model: &Served) -> Vec<(Arc<Served>, Arc<Worker>)> {
        let others = self.with_retired().into_iter().filter(|other| !std::ptr::eq(&**other, model));
        others.filter_map(|other| other.worker().map(|worker| (other, worker))).collect()
    }
}
