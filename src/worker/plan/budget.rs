//! The memory that a model may take of each device.

use anyhow::Result;

use crate::shared::device;
use crate::shared::llama::{self, Gpu};
use crate::shared::protocol::{Claim, DeviceUsage, HOST, Settings};

#[derive(Debug, Clone)]
pub struct Budget {
    pub gpus: Vec<Gpu>,
    utilization: f64,
    ram: Ram,
    neighbours: Vec<Claim>,
}

#[derive(Debug, Clone, Copy)]
struct Ram {
    total_bytes: u64,
    usable_bytes: u64,
    /// For all models together.
    limit_bytes: u64,
}

impl Budget {
    /// This machine as it is now, with the modules and the nodes in `settings`.
    pub fn here(settings: &Settings) -> Result<Self> {
        settings.backend_modules.iter().try_for_each(|file| llama::load_module(file).map(drop))?;
        settings.nodes.iter().try_for_each(|node| llama::add_node(node))?;
        Ok(Self::with(llama::gpus(), settings))
    }

    /// This machine's RAM, with cards of these sizes instead of its own.
    pub fn imagined(sizes: &[u64], settings: &Settings) -> Result<Self> {
        let cards = sizes
            .iter()
            .enumerate()
            .map(|(at, &bytes)| llama::imagine_gpu(&format!("GPU{at}"), bytes));
        Ok(Self::with(cards.collect::<Result<_>>()?, settings))
    }

    fn with(gpus: Vec<Gpu>, settings: &Settings) -> Self {
        let ram = Ram {
            total_bytes: device::ram().total_bytes,
            usable_bytes: device::ram().free_bytes / 10 * 9,
            limit_bytes: settings.ram_budget_bytes.unwrap_or(u64::MAX),
        };
        Self {
            gpus,
            utilization: settings.gpu_memory_utilization,
            ram,
            neighbours: settings.neighbours.clone(),
        }
    }

    /// With so much RAM instead of this machine's, all of it free.
    pub fn with_ram(self, bytes: u64) -> Self {
        Self { ram: Ram { total_bytes: bytes, usable_bytes: bytes / 10 * 9, ..self.ram }, ..self }
    }

    /// The most that it could be with the other models unloaded.
    pub fn without_neighbours(&self) -> Self {
        let mut budget = Self { neighbours: Vec::new(), ..self.clone() };
        for Claim { device, held_bytes, .. } in &self.neighbours {
            budget.ram.usable_bytes += if self.is_in_ram(device) { *held_bytes } else { 0 };
            for gpu in budget.gpus.iter_mut().filter(|gpu| gpu.name == *device) {
                gpu.free_bytes = (gpu.free_bytes + held_bytes).min(gpu.total_bytes);
            }
        }
        budget
    }

    /// The rest of a card is kept back: half for its driver's overhead, and half as a margin.
    pub fn bytes(&self, device: &str) -> u64 {
        let claims = self.neighbours.iter();
        let Some(gpu) = self.gpu(device) else {
            // Mapped weights count as free memory, so all of the others' share is taken off.
            let in_ram = claims.filter(|claim| self.is_in_ram(&claim.device));
            let promised = in_ram.map(|claim| claim.promised_bytes).sum();
            return self.ram.usable_bytes.min(self.ram.limit_bytes).saturating_sub(promised);
        };
        let on_it = claims.filter(|claim| claim.device == device);
        let counted = |claim: &Claim| if gpu.sees_other_programs { claim.held_bytes } else { 0 };
        let uncounted: u64 = on_it.map(|claim| claim.promised_bytes - counted(claim)).sum();
        gpu.free_bytes.saturating_sub(self.kept_back(gpu) + uncounted)
    }

    /// Unified memory has a limit of its own, and is a part of the RAM too.
    pub fn needs(&self, device: &str, usage: &[DeviceUsage]) -> u64 {
        let counts = |part: &&DeviceUsage| {
            part.name == device || (device == HOST && self.is_in_ram(&part.name))
        };
        let allowed_for = self.gpu(device).map_or(0, |gpu| self.kept_back(gpu) / 2);
        let bytes = |part: &DeviceUsage| {
            part.total_bytes() + part.overhead_bytes.saturating_sub(allowed_for)
        };
        usage.iter().filter(counts).map(bytes).sum()
    }

    /// A device that cannot hold its part: a GPU, if any of them cannot.
    pub fn overflow<'a>(&self, usage: &'a [DeviceUsage]) -> Option<&'a str> {
        usage.iter().map(|device| device.name.as_str()).rfind(|device| !self.holds(device, usage))
    }

    pub fn holds(&self, device: &str, usage: &[DeviceUsage]) -> bool {
        self.needs(device, usage) <= self.bytes(device)
    }

    /// What the cards have left beside `usage`, as far as they have experts to put there.
    pub fn expert_cache_bytes(&self, usage: &[DeviceUsage]) -> u64 {
        let spare = |DeviceUsage { name, cacheable_bytes, .. }: &DeviceUsage| {
            self.bytes(name).saturating_sub(self.needs(name, usage)).min(*cacheable_bytes)
        };
        usage.iter().map(spare).sum()
    }

    pub fn leaves_half_of_the_ram(&self, usage: &[DeviceUsage]) -> bool {
        let half = self.ram.total_bytes.min(self.ram.limit_bytes) / 2;
        self.needs(HOST, usage) + half <= self.bytes(HOST)
    }

    pub fn gpu(&self, name: &str) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.name == name)
    }

    fn kept_back(&self, gpu: &Gpu) -> u64 {
        (gpu.total_bytes as f64 * (1.0 - self.utilization)) as u64
    }

    fn is_in_ram(&self, device: &str) -> bool {
        device == HOST || self.gpu(device).is_some_and(|gpu| gpu.is_unified)
    }
}
