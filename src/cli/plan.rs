//! `plan`: what fits, and where each part goes.

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::{Value, json};

use super::choice;
use super::flags::{EngineFlags, MODEL_HELP, Output, library};
use super::values::card_memory;
use crate::shared::llama::WeightsFile;
use crate::shared::models::Fetching;
use crate::shared::paths::Paths;
use crate::shared::protocol::{Compute, DeviceUsage, KvType, Settings};
use crate::shared::report::{self, Cell, Format, Table};
use crate::worker::plan::{Budget, Fit, Plan, Seq2SeqPlan};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = format!("{MODEL_HELP} [default: rank the catalogue]"))]
    model: Option<String>,
    /// Plan for cards that are not here, such as 12GB or 8GB,8GB
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = card_memory, conflicts_with = "rpc")]
    vram: Vec<u64>,
    /// Plan for so much RAM instead of this machine's, such as 32GB
    #[arg(long, value_name = "SIZE", value_parser = card_memory)]
    ram: Option<u64>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    engine: EngineFlags,
}

impl Args {
    fn budget(&self, settings: &Settings) -> Result<Budget> {
        let budget = match &self.vram[..] {
            [] => Budget::here(settings)?,
            cards => Budget::imagined(cards, settings)?,
        };
        Ok(self.ram.into_iter().fold(budget, Budget::with_ram))
    }
}

/// Prints the plan even when the model does not fit, and then fails with what to change.
pub fn run(args: &Args, paths: &Paths) -> Result<()> {
    let Some(model) = &args.model else {
        let settings = args.engine.without_a_model(paths)?;
        return choice::print_ranking(&settings, &args.budget(&settings)?, args.output.format);
    };
    let headers = tempfile::tempdir()?;
    let settings = args.engine.resolve_in(
        &library(paths)?,
        model,
        Fetching::Headers(headers.path()),
        paths,
    )?;
    let name = &settings.name;
    let budget = args.budget(&settings)?;
    if let Some(file) = WeightsFile::open(&settings.weights)? {
        return print_seq2seq(
            name,
            &Seq2SeqPlan::new(&file, &settings, budget)?,
            args.output.format,
        );
    }
    let plan = Plan::new(&settings, budget)?;
    let kv_type = settings.compute.kv_type;
    let format = args.output.format;
    let usage = plan.usage(kv_type, plan.context_tokens)?;
    match format {
        Format::Json => {
            report::print_json(&json_report(name, &plan, &usage, &trade(&plan, &settings)?)?)?
        }
        Format::Csv => contexts(&plan).print(format)?,
        Format::Table | Format::Md => {
            report::print(&format!(
                "KV of one sequence of {name}, at {} a token in {}:\n\n",
                ByteSize(plan.kv_bytes_per_token()?),
                kv_type.name()
            ))?;
            contexts(&plan).print(format)?;
            report::print(&format!(
                "\nWhere each part goes, with {} tokens of {} KV:\n\n",
                plan.context_tokens,
                kv_type.name()
            ))?;
            devices(&plan.budget, &usage).print(format)?;
            report::print(&summary(&plan))?;
            report::print(match plan.caches_experts() {
                true => "\nHow it runs as the context fills. The speeds are rough estimates:\n\n",
                false => {
                    "\nWhat each --ctx-size costs. The speeds, with that context full, are rough estimates:\n\n"
                }
            })?;
            trade(&plan, &settings)?.print(format)?;
        }
    }
    plan.check()
}

fn print_seq2seq(name: &str, plan: &Seq2SeqPlan, format: Format) -> Result<()> {
    let usage = &plan.usage;
    let slots = plan.capacity.slots;
    let table = devices(&plan.budget, std::slice::from_ref(usage));
    match format {
        Format::Json => report::print_json(&json!({
            "model": name,
            "fits": plan.check().is_ok(),
            "problem": plan.check().err().map(|problem| problem.to_string()),
            "warning": plan.cpu_warning(),
            "ctx_size": plan.capacity.tokens,
            "parallel": slots,
            "weights_bytes": usage.weights_bytes,
            "compute_bytes": usage.compute_bytes,
            "kv_bytes": usage.kv_bytes,
            "draft_bytes": usage.draft_bytes,
            "devices": table.json(),
        }))?,
        Format::Csv => table.print(format)?,
        Format::Table | Format::Md => {
            report::print(&format!("What {name} takes, with {slots} requests at once:\n\n"))?;
            table.print(format)?;
            plan.cpu_warning()
                .map_or(Ok(()), |warning| report::print(&format!("\nNote: {warning}.\n")))?;
        }
    }
    plan.check()
}

/// Powers of two from `first` on, the longest that there is, and the plan's own.
fn lengths(plan: &Plan, first: usize) -> Vec<usize> {
    let longest = plan.trained_context().max(plan.context_tokens);
    let doubling = std::iter::successors(Some(first), |length| Some(2 * length));
    let mut lengths: Vec<_> = doubling.take_while(|&length| length < longest).collect();
    lengths.extend([longest, plan.context_tokens]);
    lengths.sort_unstable();
    lengths.dedup();
    lengths
}

/// The placement and the speed that go with each context, as far as any fits.
fn trade(plan: &Plan, settings: &Settings) -> Result<Table> {
    let mut rows = Vec::new();
    for length in lengths(plan, 8192) {
        let is_planned = length == plan.context_tokens;
        // A shorter context changes nothing for a model that is not held back by this one.
        let is_held_back = plan.fit() == Fit::Poor && !plan.caches_experts();
        let is_same = is_planned || (length < plan.context_tokens && !is_held_back);
        let other = (!is_same).then(|| {
            Plan::new(&Settings { ctx_size: Some(length), ..settings.clone() }, plan.budget.clone())
        });
        let plan = match &other {
            None => plan,
            Some(Ok(other)) => other,
            Some(Err(_)) => break,
        };
        if plan.check().is_err() {
            break;
        }
        let depth = plan.at_depth(length)?;
        rows.push(vec![
            Cell::count(length),
            Cell::count(plan.placement().gpu_layers as usize),
            Cell::count(plan.placement().cpu_moe_layers as usize),
            Cell::count(plan.compute().ubatch_size),
            Cell::Bytes(depth.expert_cache_bytes),
            Cell::count(depth.prefill_rate.round() as usize),
            Cell::count(depth.decode_rate.round() as usize),
            Cell::text(if is_planned { "planned" } else { "" }),
        ]);
    }
    let columns = vec![
        "ctx_size",
        "gpu_layers",
        "n_cpu_moe",
        "ubatch_size",
        "expert_cache_bytes",
        "estimated_prefill_per_second",
        "estimated_tokens_per_second",
        "note",
    ];
    Ok(Table { columns, rows })
}

fn contexts(plan: &Plan) -> Table {
    let row = |length: usize| {
        // A model whose heads are too narrow for a type's blocks has no figure for it.
        let bytes = |kv_type| {
            plan.usage(kv_type, length)
                .map_or(Cell::Empty, |usage| Cell::Bytes(total(&usage, |device| device.kv_bytes)))
        };
        std::iter::once(Cell::count(length)).chain(KvType::ALL.map(bytes)).collect()
    };
    Table {
        columns: vec!["ctx_tokens", "f16_bytes", "q8_0_bytes", "q4_0_bytes"],
        rows: lengths(plan, 2048).into_iter().map(row).collect(),
    }
}

fn devices(budget: &Budget, usage: &[DeviceUsage]) -> Table {
    let row = |device: &DeviceUsage| {
        let bytes = [
            device.weights_bytes,
            device.compute_bytes,
            device.kv_bytes,
            device.draft_bytes,
            device.total_bytes(),
            budget.bytes(&device.name),
            device.overhead_bytes,
        ];
        std::iter::once(Cell::text(&device.name)).chain(bytes.map(Cell::Bytes)).collect()
    };
    let columns = vec![
        "name",
        "weights_bytes",
        "compute_bytes",
        "kv_bytes",
        "draft_bytes",
        "total_bytes",
        "budget_bytes",
        "overhead_bytes",
    ];
    Table { columns, rows: usage.iter().map(row).collect() }
}

fn summary(plan: &Plan) -> String {
    let longest =
        KvType::ALL.map(|kv_type| format!("{} in {}", plan.max_context(kv_type), kv_type.name()));
    let mut text = format!(
        "\nLongest context that fits: {} (trained for {}).\n",
        longest.join(", "),
        plan.trained_context()
    );
    if !plan.bears_quantised_kv() {
        text += "This family's replies suffer from quantised KV, even in q8_0.\n";
    }
    if plan.check().is_ok() {
        text += &format!(
            "Up to {} requests run at once, and share {} tokens of KV.\n",
            plan.max_shape.sequences, plan.max_shape.cells
        );
    }
    if !plan.budget.gpus.is_empty() {
        text +=
            &format!("Layers on the GPU: {} of {}.\n", plan.placement().gpu_layers, plan.layers());
    }
    let warnings = [plan.cpu_warning(), plan.attention_warning(), plan.context_warning()]
        .into_iter()
        .flatten();
    warnings.fold(text, |text, warning| format!("{text}Note: {warning}.\n"))
}

fn json_report(name: &str, plan: &Plan, usage: &[DeviceUsage], trade: &Table) -> Result<Value> {
    let Compute { kv_type, batch_size, ubatch_size, .. } = *plan.compute();
    Ok(json!({
        "model": name,
        "fits": plan.check().is_ok(),
        "problem": plan.check().err().map(|problem| problem.to_string()),
        "warning": plan.cpu_warning(),
        "attention_warning": plan.attention_warning(),
        "context_warning": plan.context_warning(),
        "ctx_size": plan.context_tokens,
        "batch_size": batch_size,
        "ubatch_size": ubatch_size,
        "parallel": plan.max_shape.sequences,
        "kv_type": kv_type,
        "weights_bytes": total(usage, |device| device.weights_bytes),
        "compute_bytes": total(usage, |device| device.compute_bytes),
        "kv_bytes": total(usage, |device| device.kv_bytes),
        "draft_bytes": total(usage, |device| device.draft_bytes),
        "fixed_state_bytes": total(usage, |device| device.fixed_state_bytes),
        "kv_bytes_per_token": plan.kv_bytes_per_token()?,
        "weights_read_per_token": plan.weights_read().collect::<Value>(),
        "max_ctx_tokens": plan.max_context(kv_type),
        "trained_ctx_tokens": plan.trained_context(),
        "layers": plan.layers(),
        "gpu_layers": plan.placement().gpu_layers,
        "n_cpu_moe": plan.placement().cpu_moe_layers,
        "expert_cache_bytes": plan.expert_cache_bytes()?,
        "pins_experts": plan.caches_experts() && plan.placement().loading.avoids_mapping,
        "devices": devices(&plan.budget, usage).json(),
        "contexts": contexts(plan).json(),
        "trade": trade.json(),
    }))
}

fn total(usage: &[DeviceUsage], part: fn(&DeviceUsage) -> u64) -> u64 {
    usage.iter().map(part).sum()
}
