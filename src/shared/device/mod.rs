//! This machine: its cores, its RAM, and the cards that its NVIDIA driver knows.

mod cgroup;

use std::path::Path;

use nvml_wrapper::Nvml;
use sysinfo::{CpuRefreshKind, Disks, MemoryRefreshKind, RefreshKind, System};

use crate::shared::llama;
use crate::shared::protocol::HOST;

/// llama-cpp-2 builds Metal on Apple silicon without being asked.
const HAS_METAL: bool =
    cfg!(any(feature = "metal", all(target_os = "macos", target_arch = "aarch64")));

/// Those in this build, and those loaded as modules.
pub fn back_ends() -> Vec<String> {
    let all = [
        ("CPU", true),
        ("RPC", true),
        ("CUDA", cfg!(feature = "cuda")),
        ("Vulkan", cfg!(feature = "vulkan")),
        ("Metal", HAS_METAL),
    ];
    let built = all.into_iter().filter(|(_, is_built)| *is_built).map(|(name, _)| name.to_owned());
    built.chain(llama::modules().into_iter().map(|module| module.name)).collect()
}

#[derive(Debug, Clone, Copy)]
pub struct Ram {
    pub total_bytes: u64,
    /// The page cache counts as free.
    pub free_bytes: u64,
}

/// Within the limits of this process's container or service.
pub fn ram() -> Ram {
    let system = System::new_with_specifics(
        RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()),
    );
    let total_bytes = system.total_memory();
    let free_bytes = system.available_memory();
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = cgroup::limits(&groups, Path::new("/sys/fs/cgroup"));
    limits.fold(Ram { total_bytes, free_bytes }, |ram, group| Ram {
        total_bytes: ram.total_bytes.min(group.total_bytes),
        free_bytes: ram.free_bytes.min(group.free_bytes),
    })
}

/// Of a device that the ledger names, as it is now.
pub fn memory(name: &str) -> Option<Ram> {
    if name == HOST {
        return Some(ram());
    }
    let gpu = llama::gpu(name)?;
    let free_bytes =
        if gpu.is_unified { gpu.free_bytes.min(ram().free_bytes) } else { gpu.free_bytes };
    Some(Ram { total_bytes: gpu.total_bytes, free_bytes })
}

pub fn free_disk_bytes(path: &Path) -> Option<u64> {
    let path = std::path::absolute(path)
        .ok()?
        .ancestors()
        .find_map(|folder| folder.canonicalize().ok())?;
    let disks = Disks::new_with_refreshed_list();
    let holding = disks.iter().filter(|disk| path.starts_with(disk.mount_point()));
    holding
        .max_by_key(|disk| disk.mount_point().as_os_str().len())
        .map(|disk| disk.available_space())
}

/// Of any kind, as far as this process may use them.
pub fn physical_cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed))
}

/// llama.cpp is built with these, and would end with SIGILL on a CPU that lacks them.
pub fn check_instructions() -> anyhow::Result<()> {
    #[cfg(target_arch = "x86_64")]
    anyhow::ensure!(
        is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && is_x86_feature_detected!("bmi2")
            || option_env!("GGML_AVX2") == Some("OFF"),
        "this CPU lacks AVX2, FMA, F16C or BMI2, which this build needs; docs/packaging.md says how to build without them"
    );
    #[cfg(all(target_arch = "aarch64", target_os = "linux"))]
    anyhow::ensure!(
        std::arch::is_aarch64_feature_detected!("dotprod")
            && std::arch::is_aarch64_feature_detected!("fp16")
            || option_env!("LONGWICK_ARM_DOTPROD").is_none(),
        "this CPU lacks the dot product or fp16 instructions, which this build needs; build from source instead"
    );
    Ok(())
}

pub fn cpu_name() -> String {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    system.cpus().first().map_or_else(System::cpu_arch, |cpu| cpu.brand().trim().to_owned())
}

pub fn os_name() -> String {
    System::long_os_version().unwrap_or_else(|| std::env::consts::OS.into())
}

#[derive(Debug)]
pub struct Nvidia {
    pub driver: String,
    pub cards: Vec<NvidiaCard>,
}

#[derive(Debug)]
pub struct NvidiaCard {
    pub name: String,
    pub total_bytes: u64,
    pub free_bytes: u64,
}

/// Asks the driver itself, so it sees cards that this build cannot use. Most machines have none.
pub fn nvidia() -> Option<Nvidia> {
    let nvml = Nvml::init().ok()?;
    let card = |index| {
        let card = nvml.device_by_index(index).ok()?;
        let memory = card.memory_info().ok()?;
        Some(NvidiaCard {
            name: card.name().ok()?,
            total_bytes: memory.total,
            free_bytes: memory.free,
        })
    };
    let cards = (0..nvml.device_count().ok()?).filter_map(card).collect();
    Some(Nvidia { driver: nvml.sys_driver_version().ok()?, cards })
}

/// Why nothing is offloaded although it could be, if that is so. For when ggml has no GPU.
pub fn unused_gpu_warning() -> Option<String> {
    let built_for_gpu = HAS_METAL
        || cfg!(any(feature = "cuda", feature = "vulkan"))
        || !llama::modules().is_empty();
    match nvidia().and_then(|nvidia| nvidia.cards.into_iter().next()) {
        Some(card) if !built_for_gpu => Some(format!(
            "everything runs on the CPU, because this build cannot use the {}; use the CUDA build, or rebuild with `--features cuda`",
            card.name
        )),
        _ if built_for_gpu => {
            Some("everything runs on the CPU, because no GPU answered; check its driver".into())
        }
        _ => None,
    }
}
