//! The log, on standard error and in any file that is asked for.

use std::fmt;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context as _, Result, anyhow};
use tracing::Level;
use tracing_subscriber::field::RecordFields;
use tracing_subscriber::filter::{Targets, dynamic_filter_fn};
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::prelude::*;

use crate::shared::paths::variable;

/// By this a worker learns of the server's file.
pub const FILE_VARIABLE: &str = "LONGWICK_LOG_FILE";

static FILE: OnceLock<PathBuf> = OnceLock::new();
static MODEL: OnceLock<String> = OnceLock::new();
static IS_QUIET: AtomicBool = AtomicBool::new(false);

struct NamingModel;

pub fn start(file: Option<PathBuf>) -> Result<()> {
    let asked = variable("LONGWICK_LOG").map(|level| level.parse::<Level>()).transpose();
    let asked = asked.map_err(|_| anyhow!("LONGWICK_LOG must be error, warn, info or debug"))?;
    let has_colour = io::stderr().is_terminal() && variable("NO_COLOR").is_none();
    let lines = tracing_subscriber::fmt::layer()
        .fmt_fields(NamingModel)
        .with_writer(io::stderr)
        .with_ansi(has_colour)
        .with_target(false)
        .log_internal_errors(false);
    let open = |path: PathBuf| {
        let file = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(FILE.get_or_init(|| path.clone()));
        file.with_context(|| format!("cannot open the log file {}", path.display()))
    };
    let copy = file.map(open).transpose()?.map(|file| {
        tracing_subscriber::fmt::layer()
            .fmt_fields(NamingModel)
            .with_writer(file)
            .with_ansi(false)
            .with_target(false)
            .log_internal_errors(false)
    });
    // The first layer lays out a span's fields for both, and a file should have no colours.
    tracing_subscriber::registry()
        .with(copy)
        .with(lines)
        .with(dynamic_filter_fn(move |line, _| {
            asked.is_some() || *line.level() <= Level::WARN || !IS_QUIET.load(Ordering::Relaxed)
        }))
        .with(Targets::new().with_target("longwick", asked.unwrap_or(Level::INFO)))
        .init();
    Ok(())
}

pub fn file() -> Option<&'static Path> {
    FILE.get().map(PathBuf::as_path)
}

/// Every later line of this process is about that model.
pub fn name_model(name: &str) {
    MODEL.get_or_init(|| name.replace(char::is_control, " "));
}

/// Leaves only warnings and errors, for when the terminal shows a chat.
pub fn quieten() {
    IS_QUIET.store(true, Ordering::Relaxed);
}

impl<'w> FormatFields<'w> for NamingModel {
    fn format_fields<R: RecordFields>(&self, mut writer: Writer<'w>, fields: R) -> fmt::Result {
        MODEL.get().map_or(Ok(()), |name| write!(writer, "{name}: "))?;
        DefaultFields::new().format_fields(writer, fields)
    }
}
