//! `transcribe`: speech to text.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use clap::ValueEnum;

use super::client::{self, ServerFlags};
use super::connection::Connection;
use super::flags::{EngineFlags, MODEL_HELP};
use crate::shared::models::Fetching;
use crate::shared::paths::Paths;
use crate::shared::{log, report};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// WAV, MP3, M4A, FLAC, Ogg or WebM; `-` reads piped input
    file: PathBuf,
    /// What is spoken, such as en or german [default: as the first speech sounds]
    #[arg(long)]
    language: Option<String>,
    /// Names and terms to spell as they are here
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    /// Write it in English
    #[arg(long)]
    translate: bool,
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    format: Format,
    #[command(flatten)]
    server: ServerFlags,
    #[command(flatten)]
    engine: EngineFlags,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
    /// With each segment's times
    #[value(name = "verbose_json", alias = "verbose-json")]
    VerboseJson,
    Srt,
    Vtt,
}

pub fn run(args: &Args, paths: &Paths) -> Result<()> {
    let path = args.file.display();
    ensure!(!args.file.is_dir(), "{path} is a folder");
    let sound: Box<dyn Read> = match args.file.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(&args.file).with_context(|| format!("cannot read {path}"))?),
    };
    let connection =
        Connection::open(&args.model, &args.server, &args.engine, Fetching::Missing, paths)?;
    log::quieten();
    let format = args.format.to_possible_value();
    let streams = args.format == Format::Text;
    let temperature =
        args.engine.replies.defaults().sampling.temperature.map(|given| given.to_string());
    let fields = [
        ("model", Some(&*connection.model)),
        ("language", args.language.as_deref()),
        ("prompt", args.prompt.as_deref()),
        ("temperature", temperature.as_deref()),
        ("response_format", format.as_ref().map(|format| format.get_name())),
        ("stream", streams.then_some("true")),
    ];
    let route = if args.translate { "/v1/audio/translations" } else { "/v1/audio/transcriptions" };
    let reply = connection.client.upload(route, &fields, sound)?;
    if !streams {
        return report::print(&format!(
            "{}\n",
            io::read_to_string(reply.into_reader())?.trim_end()
        ));
    }
    for chunk in client::chunks(reply) {
        report::print(chunk?["delta"].as_str().unwrap_or("\n"))?;
    }
    Ok(())
}
