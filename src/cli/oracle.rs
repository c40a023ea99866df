//! `oracle`: whether a model's KV comes through all that the engine does to it.

use anyhow::{Context as _, Result, ensure};

use super::flags::{EngineFlags, MODEL_HELP, Output};
use crate::shared::llama::Reading;
use crate::shared::paths::Paths;
use crate::shared::report::{Cell, Table};
use crate::worker::kv::oracle::{self, Finding, TOLERANCE};
use crate::worker::plan::{Budget, Models, Plan};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: String,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    engine: EngineFlags,
}

pub fn run(args: &Args, paths: &Paths) -> Result<()> {
    let (name, settings) = args.engine.resolve(&args.model, paths)?;
    let plan = Plan::new(&settings, Budget::here(&settings)?)?;
    plan.check()?;
    let models =
        Models::open(&settings, plan.assistant.as_ref(), plan.placement(), Reading::Whole)?;
    let report = oracle::consult(&models.target, plan.compute())
        .with_context(|| format!("{name} fails the oracle"))?;
    let passes = |finding: &Finding| finding.difference <= TOLERANCE;
    let row = |finding: &Finding| {
        let tier = Cell::text(report.tier.name());
        vec![
            tier,
            Cell::text(finding.after),
            Cell::Decimal(finding.difference),
            Cell::Flag(passes(finding)),
        ]
    };
    let rows = report.findings.iter().map(row).collect();
    Table { columns: vec!["tier", "after", "difference", "passes"], rows }
        .print(args.output.format)?;
    ensure!(
        report.findings.iter().all(passes),
        "{name} fails the oracle; try --kv-tier base, and report this"
    );
    Ok(())
}
