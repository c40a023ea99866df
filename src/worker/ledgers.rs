//! The latest ledger that the engine's thread has published, for other threads to read at once.

use std::sync::{Arc, Mutex, MutexGuard};

use crate::shared::protocol::{DeviceUsage, Ledger};
use crate::shared::{device, llama};

#[derive(Clone, Default)]
pub struct Ledgers(Arc<Mutex<Published>>);

#[derive(Default)]
struct Published {
    model: Option<Ledger>,
    embedder: Vec<DeviceUsage>,
}

impl Ledgers {
    /// On the engine's thread, which alone may talk to a node.
    pub fn publish(&self, mut ledger: Ledger) {
        ledger.devices.iter_mut().filter(|device| is_node(device)).for_each(measure);
        (ledger.device_copies, ledger.device_copy_bytes) = llama::device_copies();
        self.lock().model = Some(ledger);
    }

    pub fn publish_embedder(&self, usage: Vec<DeviceUsage>) {
        self.lock().embedder = usage;
    }

    /// `None` while the model loads.
    pub fn latest(&self) -> Option<Ledger> {
        let published = self.lock();
        let mut ledger = published.model.clone()?;
        for embedder in &published.embedder {
            DeviceUsage::named(&mut ledger.devices, &embedder.name).compute_bytes +=
                embedder.compute_bytes + embedder.kv_bytes;
        }
        Some(ledger)
    }

    /// With what this machine's devices have free now.
    pub fn current(&self) -> Option<Ledger> {
        let mut ledger = self.latest()?;
        ledger.devices.iter_mut().filter(|device| !is_node(device)).for_each(measure);
        Some(ledger)
    }

    fn lock(&self) -> MutexGuard<'_, Published> {
        self.0.lock().expect("nothing panics while holding the ledger")
    }
}

fn measure(usage: &mut DeviceUsage) {
    let memory = device::memory(&usage.name);
    (usage.free_bytes, usage.capacity_bytes) =
        memory.map(|memory| (memory.free_bytes, memory.total_bytes)).unzip();
}

fn is_node(device: &DeviceUsage) -> bool {
    device.name.starts_with("RPC")
}
