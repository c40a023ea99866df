//! The memory that this model shares with other programs, and with the server's other models.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::ledgers::Ledgers;
use super::outbox::Outbox;
use crate::shared::protocol::{Claim, DeviceUsage, HOST, Report, RequestId, Settings};
use crate::shared::{device, llama};
use crate::worker::kv::Devices;

/// Another model may have to save its sequences and leave.
const LONGEST_ANSWER: Duration = Duration::from_secs(60);
/// A device has run short. Below half its margin that cannot wait; below all of it, it may be our
/// own doing, and so waits for a pause that is longer than an agent's.
const GRACE: [(u64, Duration); 2] = [(2, Duration::from_secs(2)), (1, Duration::from_secs(60))];

#[derive(Clone)]
pub struct Machine {
    pub ledgers: Ledgers,
    /// `None` if there are no other models.
    server: Option<Outbox>,
    ram_budget_bytes: Option<u64>,
    kept_back_share: f64,
    neighbours: Arc<Mutex<Neighbours>>,
}

#[derive(Default)]
struct Neighbours {
    asked_at: Option<Instant>,
    /// The latest answer was no, and nobody has heard it yet.
    have_refused: bool,
    claims: Vec<Claim>,
    /// The server's commands to give memory back, which are still to be answered.
    wishes: Vec<RequestId>,
}

impl Machine {
    pub fn alone(settings: &Settings) -> Self {
        Self {
            ledgers: Ledgers::default(),
            server: None,
            ram_budget_bytes: None,
            kept_back_share: 1.0 - settings.gpu_memory_utilization,
            neighbours: Arc::default(),
        }
    }

    pub fn new(settings: &Settings, server: &Outbox) -> Self {
        Self {
            server: settings.shares_machine.then(|| server.clone()),
            ram_budget_bytes: settings.ram_budget_bytes.filter(|_| settings.shares_machine),
            ..Self::alone(settings)
        }
    }

    /// Whether another program seems to want a device that holds some of the KV.
    pub fn is_short_after(&self, idle: Duration) -> bool {
        let Some(&(divisor, _)) = GRACE.iter().rfind(|(_, grace)| idle >= *grace) else {
            return false;
        };
        let is_short = |DeviceUsage { name, kv_bytes, free_bytes, .. }: &DeviceUsage| {
            *kv_bytes > 0 && free_bytes.is_some_and(|free| free < self.margin_bytes(name) / divisor)
        };
        self.ledgers.current().is_some_and(|ledger| ledger.devices.iter().any(is_short))
    }

    pub fn hear_answer(&self, was_room_made: bool) {
        let mut neighbours = self.neighbours();
        neighbours.asked_at = None;
        neighbours.have_refused = !was_room_made;
    }

    pub fn hear_claims(&self, claims: Vec<Claim>) {
        self.neighbours().claims = claims;
    }

    pub fn hear_wish(&self, id: RequestId) {
        self.neighbours().wishes.push(id);
    }

    pub fn take_wishes(&self) -> Vec<RequestId> {
        std::mem::take(&mut self.neighbours().wishes)
    }

    fn held_by_neighbours(&self, device: &str) -> u64 {
        let neighbours = self.neighbours();
        let on_it = neighbours.claims.iter().filter(|claim| claim.device == device);
        on_it.map(|claim| claim.held_bytes).sum()
    }

    fn neighbours(&self) -> MutexGuard<'_, Neighbours> {
        self.neighbours.lock().expect("nothing panics while holding the neighbours")
    }
}

impl Devices for Machine {
    fn free_bytes(&self, name: &str) -> Option<u64> {
        let free = device::memory(name)?.free_bytes;
        if name != HOST
            && let Some(gpu) = llama::gpu(name).filter(|gpu| !gpu.sees_other_programs)
        {
            return Some(free.min(gpu.free_bytes.saturating_sub(self.held_by_neighbours(name))));
        }
        let Some(budget) = self.ram_budget_bytes.filter(|_| name == HOST) else {
            return Some(free);
        };
        let own = self.ledgers.latest().map_or(0, |ledger| ledger.host_bytes());
        Some(free.min(budget.saturating_sub(own + self.held_by_neighbours(HOST))))
    }

    /// Half of what a plan keeps back, since a driver takes some of that.
    fn margin_bytes(&self, name: &str) -> u64 {
        match name {
            HOST => device::ram().total_bytes / 20,
            _ => llama::gpu(name)
                .map_or(0, |gpu| (gpu.total_bytes as f64 * self.kept_back_share / 2.0) as u64),
        }
    }

    fn ask_for_room(&mut self) -> bool {
        let mut neighbours = self.neighbours();
        let is_unanswered = neighbours.asked_at.take().is_some();
        let is_refused = std::mem::take(&mut neighbours.have_refused) || is_unanswered;
        let Some(server) = self.server.as_ref().filter(|_| !is_refused) else { return false };
        neighbours.asked_at = Some(Instant::now());
        server.send(&Report::WantsRoom);
        true
    }

    fn is_waiting_for_room(&self) -> bool {
        self.neighbours().asked_at.is_some_and(|at| at.elapsed() < LONGEST_ANSWER)
    }
}
