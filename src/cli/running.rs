//! `ps`, `stop` and `show`.

use std::fmt::Write;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use bytesize::ByteSize;
use serde_json::{Value, json};
use tracing::info;

use super::client::ServerFlags;
use super::connection::{Connection, context_of};
use super::flags::{EngineFlags, MODEL_HELP, Output};
use crate::shared::models::Fetching;
use crate::shared::paths::Paths;
use crate::shared::protocol::did_you_mean;
use crate::shared::report::{self, Cell, Format, Table};

/// The API has no word for never, and gives a date that is far off.
const NEVER: Duration = Duration::from_secs(50 * 365 * 86_400);

#[derive(clap::Args)]
pub struct Ps {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: ServerFlags,
}

#[derive(clap::Args)]
pub struct Stop {
    /// As `longwick ps` names it
    model: String,
    #[command(flatten)]
    server: ServerFlags,
}

#[derive(clap::Args)]
pub struct Show {
    #[arg(help = MODEL_HELP)]
    model: String,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: ServerFlags,
}

pub fn list(args: &Ps, paths: &Paths) -> Result<()> {
    let mut rows = Vec::new();
    for server in args.server.at_least_one(paths)? {
        for model in server.models("/api/ps")? {
            let number = |key: &str| model[key].as_u64().unwrap_or(0);
            let expiry = humantime::parse_rfc3339(text(&model["expires_at"])).ok();
            let left = expiry
                .and_then(|expiry| expiry.duration_since(SystemTime::now()).ok())
                .unwrap_or_default();
            rows.push(vec![
                Cell::text(text(&model["name"])),
                Cell::Bytes(number("size")),
                Cell::Bytes(number("size_vram")),
                Cell::Count(number("context_length")),
                if left < NEVER { Cell::Count(left.as_secs()) } else { Cell::Empty },
                Cell::text(&server.url),
            ]);
        }
    }
    let columns = vec!["name", "bytes", "gpu_bytes", "ctx_size", "seconds_left", "server"];
    Table { columns, rows }.print(args.output.format)
}

pub fn stop(args: &Stop, paths: &Paths) -> Result<()> {
    let mut known = Vec::new();
    let mut is_served = false;
    let name = args.model.rsplit('/').next().and_then(|file| file.strip_suffix(".gguf"));
    for server in args.server.at_least_one(paths)? {
        let found = server.find("/api/tags", &args.model)?;
        match found.map_or_else(
            || server.find("/api/tags", name.unwrap_or_default()),
            |found| Ok(Some(found)),
        )? {
            Some(model) => {
                server.post("/api/generate", &json!({"model": model["name"], "keep_alive": 0}))?;
                info!("the server at {} no longer has {} loaded", server.url, text(&model["name"]));
                is_served = true;
            }
            None => known.extend(server.models("/api/tags")?),
        }
    }
    if !is_served {
        let hint = did_you_mean(&args.model, known.iter().map(|model| text(&model["name"])));
        bail!(
            "no running server has {}; {}",
            args.model,
            hint.as_deref().unwrap_or("see `longwick ps`")
        );
    }
    Ok(())
}

/// It loads nothing, and fetches only headers.
pub fn show(args: &Show, paths: &Paths) -> Result<()> {
    let headers = tempfile::tempdir()?;
    let fetching = Fetching::Headers(headers.path());
    let connection =
        Connection::open(&args.model, &args.server, &EngineFlags::none()?, fetching, paths)?;
    let shown = connection.show()?;
    let mut facts = json!({
        "name": shown["model_info"]["general.basename"],
        "architecture": shown["details"]["family"],
        "parameters": shown["details"]["parameter_size"],
        "quant": shown["details"]["quantization_level"],
        "bytes": shown["size"],
        "ctx_size": context_of(&shown),
        "capabilities": shown["capabilities"],
    });
    report::merge(&mut facts, shown["settings"].clone());
    let defaults: Vec<_> = text(&shown["parameters"]).lines().collect();
    report::merge(
        &mut facts,
        json!({"defaults": defaults, "system": shown["system"], "template": shown["template"]}),
    );
    if args.output.format == Format::Json {
        return report::print_json(&facts);
    }
    let described =
        facts.as_object().into_iter().flatten().map(|(name, value)| (name, describe(name, value)));
    let described = described.filter(|(_, value)| !value.is_empty());
    if args.output.format != Format::Table {
        let rows =
            described.map(|(name, value)| vec![Cell::text(name), Cell::Text(value)]).collect();
        return Table { columns: vec!["setting", "value"], rows }.print(args.output.format);
    }
    let mut page = String::new();
    for (name, value) in described {
        let lines: Vec<_> = value.lines().map(|line| line.replace(char::is_control, " ")).collect();
        writeln!(page, "{name:<14}{}", lines.join(&format!("\n{:14}", "")))?;
    }
    report::print(&page)
}

fn describe(name: &str, value: &Value) -> String {
    match value {
        Value::Number(bytes) if name == "bytes" => {
            ByteSize(bytes.as_u64().unwrap_or(0)).to_string()
        }
        Value::Number(number) => number.to_string(),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(", "),
        other => text(other).into(),
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
