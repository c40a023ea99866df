//! `serve`, and its sweep.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use clap::builder::NonEmptyStringValueParser;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tracing::{info, warn};

use super::bench::plot_path;
use super::flags::{EngineFlags, MODEL_HELP, MOST_TOKENS, count, seconds};
use crate::bench::sweep::{self, Frontiers};
use crate::cache::Store;
use crate::http::{self, Access};
use crate::models::Library;
use crate::paths::Paths;
use crate::pool::Worker;
use crate::protocol::Settings;
use crate::report::Format;
use crate::{llama, signals};

/// How long a client that has stopped reading can delay the exit.
const GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = format!("{MODEL_HELP} [default: the installed model, if there is just one]"))]
    model: Option<String>,
    #[command(flatten)]
    listening: Listening,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    sweep: SweepFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Serving")]
struct Listening {
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Required of every request but /health
    #[arg(long, env = "LONGWICK_API_KEY", hide_env_values = true, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// A web origin that may call the API, such as https://chat.example, or *
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// A name by which this server may be reached, or *
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// The model's name in the API
    #[arg(long, alias = "served-model-name", value_name = "NAME")]
    alias: Option<String>,
    /// Requests that may wait for a slot; more get a 429
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count(0, 1 << 20))]
    max_queue: usize,
    /// A silent stream gets an empty chunk this often
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = seconds)]
    stream_keep_alive: Duration,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Context sweep")]
struct SweepFlags {
    /// Measure and exit. SPEC is START:MAX:STEP or a list [default: steps of 2048 up to 65536 or the context]
    #[arg(long, value_name = "SPEC", num_args = 0..=1, default_missing_value = "auto")]
    bench_ctx: Option<Frontiers>,
    /// Tokens decoded at each frontier
    #[arg(long, requires = "bench_ctx", value_name = "N", default_value_t = 128, value_parser = count(1, MOST_TOKENS))]
    gen_tokens: usize,
    /// Sweeps to take the median of
    #[arg(long, requires = "bench_ctx", value_name = "N", default_value_t = 1, value_parser = count(1, 1000))]
    repeat: usize,
    /// Text to use instead of the built-in prose
    #[arg(long, requires = "bench_ctx", value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    #[arg(long, requires = "bench_ctx", value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
    /// Also draw the results
    #[arg(long, requires = "bench_ctx", value_name = "FILE.svg", value_parser = plot_path)]
    plot: Option<PathBuf>,
}

pub fn run(args: Args, paths: &Paths) -> Result<()> {
    let Args { model, listening, mut engine, sweep } = args;
    if sweep.bench_ctx.is_some() {
        engine.plain_by_default();
    }
    let (name, settings) = engine.resolve(&model.map_or_else(|| only_model(paths), Ok)?, paths)?;
    let name = listening.alias.clone().unwrap_or(name);
    let SweepFlags { bench_ctx: Some(frontiers), gen_tokens, repeat, prompt_file, format, plot } =
        sweep
    else {
        return signals::runtime()?.block_on(serve(name, settings, listening));
    };
    let results =
        sweep::run(settings, &sweep::Options { frontiers, gen_tokens, repeat, prompt_file })?;
    results.print(&name, format)?;
    plot.map_or(Ok(()), |path| results.plot(&name, &path))
}

async fn serve(name: String, settings: Settings, flags: Listening) -> Result<()> {
    let mut termination = Box::pin(signals::termination()?);
    let listener = TcpListener::bind((flags.host.trim_matches(['[', ']']), flags.port)).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {}:{}", flags.host, flags.port))?;
    let address = listener.local_addr()?;
    let is_loopback = address.ip().to_canonical().is_loopback();
    if !is_loopback && flags.api_key.is_none() {
        warn!(
            "listening beyond loopback without --api-key: anyone who can reach {address} can use the model"
        );
    }
    let options = http::Options {
        model_name: name.clone(),
        access: Access {
            api_key: flags.api_key,
            origins: flags.allow_origin,
            hosts: flags.allow_host,
            is_loopback,
        },
        max_queue: flags.max_queue,
        keep_alive: flags.stream_keep_alive,
        store: settings.cache.as_ref().map(|cache| Store::new(&cache.folder, cache.bytes)),
    };
    let worker = Worker::start(settings);
    let (close, closed) = oneshot::channel::<()>();
    let server = tokio::spawn(http::serve(listener, Arc::clone(&worker), options, async {
        _ = closed.await
    }));

    let mut outcome = Ok(());
    tokio::select! {
        () = &mut termination => {}
        ready = worker.ready() => match ready {
            Err(error) => outcome = Err(error.into()),
            Ok(_) => {
                info!("serving {name} at http://{address}");
                termination.await;
                info!("saving and stopping");
            }
        }
    }
    drop(close);
    tokio::select! {
        () = worker.stop() => drop(tokio::time::timeout(GRACE, server).await),
        () = signals::termination()? => {}
    }
    outcome
}

fn only_model(paths: &Paths) -> Result<String> {
    let library = Library::open(paths)?;
    let installed: Vec<_> =
        library.shelf.all()?.iter().map(|model| library.name_of(model)).collect();
    match &installed[..] {
        [only] => Ok(only.clone()),
        [] => {
            let fitting =
                library.catalogue.suggest(llama::gpus().iter().map(|gpu| gpu.total_bytes).sum());
            let name = fitting.map_or("MODEL", |entry| &entry.name);
            Err(anyhow!(
                "no model is installed; try `longwick serve {name}`, or see `longwick list`"
            ))
        }
        _ => Err(anyhow!("name the model to serve: {}", installed.join(", "))),
    }
}
