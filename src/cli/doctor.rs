//! `doctor`: what this machine has, what this build can use of it, and what is amiss. With a
//! model: what its template accepts, and what will be repaired.

use std::sync::Arc;

use anyhow::{Result, ensure};
use bytesize::ByteSize;

use super::flags::{BackendModules, TemplateFile, library, read_template};
use crate::shared::llama::{Model, Placement, Reading, WeightsFile};
use crate::shared::models::Fetching;
use crate::shared::paths::Paths;
use crate::shared::protocol::KvTier;
use crate::shared::{device, llama, report};
use crate::worker::chat::{ChatEncoder, WAY_OUT};

#[derive(clap::Args)]
pub struct Args {
    /// Try this model's chat template, instead of reporting on the machine
    model: Option<String>,
    #[command(flatten)]
    template: TemplateFile,
    #[command(flatten)]
    modules: BackendModules,
}

pub fn run(args: &Args, paths: &Paths) -> Result<()> {
    args.modules.load()?;
    let template = args.template.read()?;
    ensure!(
        args.model.is_some() || template.is_none(),
        "--chat-template needs a model to try it on"
    );
    let lines = match &args.model {
        Some(model) => of_model(model, template.as_deref(), paths)?,
        None => of_machine(paths),
    };
    report::print(
        &lines.iter().map(|(name, value)| format!("{name:<15}{value}\n")).collect::<String>(),
    )
}

fn of_model(
    name: &str,
    template: Option<&str>,
    paths: &Paths,
) -> Result<Vec<(&'static str, String)>> {
    let library = library(paths)?;
    let headers = tempfile::tempdir()?;
    let resolved = library.resolve(name, Fetching::Headers(headers.path()))?;
    anyhow::ensure!(
        WeightsFile::open(&resolved.weights)?.is_none(),
        "{name} is an encoder-decoder, and has no chat template to try; see `longwick plan`"
    );
    let own = resolved.flags.iter().rfind(|flag| flag.key.replace('-', "_") == "chat_template");
    let own = if template.is_none() { own.and_then(|flag| flag.values.last()) } else { None };
    let own = own.map(|file| read_template(&library.catalogue.path(file))).transpose()?;
    let template = template.or(own.as_deref());
    let model = Model::open(&resolved.weights[0], &Placement::default(), Reading::DryRun, false)?;
    let tier = match model.kv_tier(KvTier::Fast) {
        _ if !model.generates() => "none, since it does not generate".into(),
        KvTier::Fast => "fast".into(),
        KvTier::Base => format!(
            "base, since {} has not passed the oracle in the fast tier",
            model.architecture()
        ),
    };
    let lines = vec![("model", resolved.name), ("KV tier", tier)];
    let source = match template {
        Some(_) => "It is the one that --chat-template gives.",
        None => "It is the model's own.",
    };
    let chats = match ChatEncoder::new(Arc::new(model), template, false) {
        Err(error) if template.is_none() => {
            let refusal = format!("Chats are refused: {error:#}; {WAY_OUT}.");
            return Ok([lines, vec![("template", refusal)]].concat());
        }
        made => made?,
    };
    Ok([lines, vec![("template", source.into())], chats.report()?].concat())
}

fn of_machine(paths: &Paths) -> Vec<(&'static str, String)> {
    let memory = |free, total| format!("{} free of {}", ByteSize(free), ByteSize(total));
    let ram = device::ram();
    let gpus = llama::gpus();
    let mut lines = vec![
        (
            "longwick",
            format!("{}, with llama-cpp-2 {}", env!("CARGO_PKG_VERSION"), llama::BINDINGS_VERSION),
        ),
        ("back ends", device::back_ends().join(", ")),
        ("built with", llama::features().to_owned()),
        ("system", device::os_name()),
        ("CPU", format!("{}; {} threads by default", device::cpu_name(), llama::default_threads())),
        ("CPU kernels", llama::cpu_kernels()),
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
    lines.push(("settings", paths.catalogue.display().to_string()));
    lines.push(("models", paths.models.display().to_string()));
    lines.push(("prompt cache", format!("{}{disk}", paths.cache.display())));

    let problems = [
        gpus.is_empty().then(device::unused_gpu_warning).flatten(),
        missing_vector_instructions(),
        library(paths).err().map(|error| format!("{error:#}").trim().into()),
    ];
    lines.extend(problems.iter().flatten().map(|problem| ("problem", problem.clone())));
    lines.extend(problems.iter().all(Option::is_none).then(|| ("problems", "none found".into())));
    lines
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
