//! Which model to run: `plan` without a model, and the offer that a first command makes.

use std::io::{self, IsTerminal};
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context as _, Result, anyhow, ensure};
use bytesize::ByteSize;
use serde_json::Value;

use super::flags::{EngineFlags, MODEL_HELP, library};
use crate::shared::models::{Catalogue, Fetching};
use crate::shared::paths::Paths;
use crate::shared::protocol::Settings;
use crate::shared::report::{self, Cell, Format, Table};
use crate::shared::{files, log};
use crate::worker::plan::{Budget, Ranked, measure_sizes, rank};

#[derive(clap::Args)]
pub struct SizesArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
}

/// The first choice for this machine.
pub struct Best {
    pub name: String,
    context_tokens: u64,
    download_bytes: u64,
    decode_rate: u64,
}

pub fn print_ranking(settings: &Settings, budget: &Budget, format: Format) -> Result<()> {
    // A plan's remarks would not say which model they are about.
    log::quieten();
    let entries = Catalogue::built_in()?;
    let ranking = rank(&entries, settings, budget)?;
    let columns = vec![
        "name",
        "fits",
        "ctx_size",
        "depth",
        "estimated_prefill_per_second",
        "estimated_tokens_per_second",
        "download_bytes",
        "tools",
        "images",
    ];
    Table { columns, rows: ranking.iter().map(row).collect() }.print(format)?;
    if !matches!(format, Format::Table | Format::Md) {
        return Ok(());
    }
    report::print(&match ranking.first().filter(|best| best.run.is_some()) {
        Some(Ranked { entry, .. }) => format!(
            "\nThe first choice is {0}; `longwick serve {0}` fetches and serves it.\n\
             The speeds are rough estimates, for a context that is filled to the depth.\n\
             `longwick plan {0}` is more exact, and counts any projector or drafter too.\n",
            entry.name
        ),
        None => "\nNone of these fits in the memory that is free.\n".into(),
    })
}

fn row(Ranked { entry, sizes, run }: &Ranked) -> Vec<Cell> {
    let figures = run.as_ref().map(|run| {
        let rates =
            [run.speed.prefill_rate, run.speed.decode_rate].map(|rate| rate.round() as usize);
        [run.context_tokens, run.depth, rates[0], rates[1]].map(Cell::count)
    });
    let mut cells = vec![Cell::text(&entry.name), Cell::Flag(run.is_some())];
    cells.extend(figures.unwrap_or([const { Cell::Empty }; 4]));
    cells.extend([
        Cell::Bytes(sizes.download_bytes),
        Cell::Flag(entry.tools),
        Cell::Flag(entry.images),
    ]);
    cells
}

/// Prints the table for a catalogue entry.
pub fn print_sizes(args: &SizesArgs, paths: &Paths) -> Result<()> {
    let headers = tempfile::tempdir()?;
    let fetching = Fetching::Headers(headers.path());
    let mut settings =
        EngineFlags::none()?.resolve_in(&library(paths)?, &args.model, fetching, paths)?;
    settings.projector = None;
    settings.speculation.draft = None;
    let sizes = measure_sizes(&settings, format!("a dry run of {}", settings.name))?;
    report::print(&format!("[model.sizes]\n{}", toml::to_string(&sizes)?))
}

/// The rows of `plan`, from a process of its own: one that looks at a card keeps some of its memory.
pub fn ranking(engine: &EngineFlags) -> Result<Value> {
    // Two at once would each count the other's memory as taken.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let mut plan = Command::new(files::own_executable()?);
    plan.args(["plan", "--format=json"]).args(engine.typed.words()?).stderr(Stdio::inherit());
    let output = plan.output().context("cannot rank the catalogue")?;
    ensure!(output.status.success(), "cannot rank the catalogue; the log says why");
    Ok(serde_json::from_slice(&output.stdout)?)
}

impl Best {
    pub fn find(engine: &EngineFlags) -> Result<Self> {
        let ranking = ranking(engine)?;
        let first = &ranking[0];
        let best = || {
            Some(Self {
                name: first["name"].as_str()?.into(),
                context_tokens: first["ctx_size"].as_u64()?,
                download_bytes: first["download_bytes"].as_u64()?,
                decode_rate: first["estimated_tokens_per_second"].as_u64()?,
            })
        };
        best().context("no model is installed, and none in the catalogue fits; see `longwick plan`")
    }

    /// Asks whether to fetch it. Without a terminal nobody can agree.
    pub fn offer(&self) -> Result<bool> {
        if !io::stdin().is_terminal() || !io::stderr().is_terminal() {
            return Ok(false);
        }
        eprint!("No model is installed, and {}.\nDownload it? [Y/n] ", self.describe());
        let mut answer = String::new();
        let has_answered = io::stdin().read_line(&mut answer)? > 0;
        Ok(has_answered && ["", "y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
    }

    pub fn advice(&self) -> String {
        format!(
            "no model is installed, and {}; `longwick pull {}` fetches it, and `longwick plan` ranks the others",
            self.describe(),
            self.name
        )
    }

    fn describe(&self) -> String {
        format!(
            "the best for this machine is {}, a download of {} that should have a context of {} tokens and write about {} a second",
            self.name,
            ByteSize(self.download_bytes),
            self.context_tokens,
            self.decode_rate
        )
    }
}

/// For a command that needs a model, and finds none.
pub fn offer_the_best(engine: &EngineFlags) -> Result<String> {
    let best = Best::find(engine)?;
    if best.offer()? { Ok(best.name) } else { Err(anyhow!(best.advice())) }
}
