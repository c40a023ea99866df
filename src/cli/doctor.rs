//! `doctor`: what this machine has, what this build can use of it, and what is amiss.

use anyhow::Result;
use bytesize::ByteSize;

use super::flags::BackendModules;
use crate::paths::Paths;
use crate::{device, llama, report};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    modules: BackendModules,
}

pub fn run(args: &Args, paths: &Paths) -> Result<()> {
    args.modules.load()?;
    let memory = |free, total| format!("{} free of {}", ByteSize(free), ByteSize(total));
    let (ram, gpus) = (device::ram(), llama::gpus());
    let mut lines = vec![
        (
            "longwick",
            format!("{}, with llama-cpp-2 {}", env!("CARGO_PKG_VERSION"), llama::BINDINGS_VERSION),
        ),
        ("back ends", device::back_ends().join(", ")),
        ("built with", llama::features().to_owned()),
        ("system", device::os_name()),
        (
            "CPU",
            format!("{}; {} threads by default", device::cpu_name(), device::default_threads()),
        ),
        ("RAM", memory(ram.free_bytes, ram.total_bytes)),
    ];
    lines.extend(gpus.iter().map(|gpu| {
        (
            "GPU",
            format!(
                "{} ({}), {}",
                gpu.name,
                gpu.description,
                memory(gpu.free_bytes, gpu.total_bytes)
            ),
        )
    }));
    lines.extend(gpus.is_empty().then(|| ("GPU", "none that this build can use".into())));
    match device::nvidia() {
        None => lines
            .push(("NVIDIA driver", "not found, which is normal without an NVIDIA card".into())),
        Some(nvidia) => {
            lines.push(("NVIDIA driver", nvidia.driver));
            lines.extend(nvidia.cards.iter().map(|card| {
                (
                    "NVIDIA card",
                    format!("{}, {}", card.name, memory(card.free_bytes, card.total_bytes)),
                )
            }));
        }
    }
    let disk = device::free_disk_bytes(&paths.cache)
        .map_or_else(String::new, |free| format!(", on a disk with {} free", ByteSize(free)));
    lines.push(("models", paths.models.display().to_string()));
    lines.push(("prompt cache", format!("{}{disk}", paths.cache.display())));

    let problems =
        [gpus.is_empty().then(device::unused_gpu_warning).flatten(), missing_vector_instructions()];
    lines.extend(problems.iter().flatten().map(|problem| ("problem", problem.clone())));
    lines.extend(problems.iter().all(Option::is_none).then(|| ("problems", "none found".into())));
    report::print(
        &lines.iter().map(|(name, value)| format!("{name:<15}{value}\n")).collect::<String>(),
    )
}

/// Some build environments drop them without a word, which makes the CPU several times slower.
fn missing_vector_instructions() -> Option<String> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && !llama::features().contains("AVX2") {
        return Some(
            "this CPU has AVX2, but the build does not use it; rebuild with `scripts/run`".into(),
        );
    }
    None
}
