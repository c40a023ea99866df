//! `serve`, and its sweep.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tracing::{info, warn};

use super::choice::{self, Best};
use super::flags::{EngineFlags, MAX_TOKENS, MODEL_HELP};
use super::keys::KeyFlags;
use super::models::{installed_models, pull_for_client};
use super::roster::Roster;
use super::servers;
use super::values::{count, duration, plot_path, seconds};
use crate::bench::sweep::{self, Frontiers};
use crate::server::http::{self, Access, Keys};
use crate::server::pool::{Policy, Pool};
use crate::shared::cache::Store;
use crate::shared::models::Fetching;
use crate::shared::paths::Paths;
use crate::shared::protocol::Settings;
use crate::shared::report::Format;
use crate::shared::signals;

/// How long a client that has stopped reading can delay the exit.
const GRACE: Duration = Duration::from_secs(2);
const UNLOAD_AFTER: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "MODEL", help = format!("{MODEL_HELP} [default: all on this machine, each loaded on demand]"))]
    models: Vec<String>,
    /// The same, as llama-server has it; its other usual flags work too
    #[arg(long, short = 'm', value_name = "MODEL")]
    model: Vec<String>,
    /// A file in that repository
    #[arg(long, value_name = "FILE", requires = "model", hide = true)]
    hf_file: Option<String>,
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
    #[command(flatten)]
    keys: KeyFlags,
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
    /// Unload a model that has been idle this long [default: 300, but never if only one was named]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    unload_after: Option<Duration>,
    /// How long a client may take over its headers or its body, or leave a reply unread
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    client_timeout: Duration,
    /// A silent stream gets an empty chunk this often
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = seconds)]
    stream_keep_alive: Duration,
    /// Do not serve the dashboard
    #[arg(long, alias = "no-webui")]
    no_ui: bool,
    /// Do not serve /slots
    #[arg(long)]
    no_slots: bool,
    /// Delete the conversations that have not been used for this long, such as 30d, unless they are pinned
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = "Prompt cache")]
    cache_max_age: Option<Duration>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Context sweep")]
struct SweepFlags {
    /// Measure and exit, with each of any lists for --kv-type, --ubatch-size and --flash-attn. SPEC is START:MAX:STEP or a list [default: steps of 2048 up to 65536 or the context]
    #[arg(long, value_name = "SPEC", num_args = 0..=1, default_missing_value = "auto")]
    bench_ctx: Option<Frontiers>,
    /// Tokens decoded at each frontier
    #[arg(long, requires = "bench_ctx", value_name = "N", default_value_t = 128, value_parser = count(1, MAX_TOKENS))]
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
    /// An earlier sweep, ours or ds4-bench's, to show beside this one
    #[arg(long, requires = "bench_ctx", value_name = "FILE.csv")]
    compare: Option<PathBuf>,
}

pub fn run(args: Args, paths: &Paths) -> Result<()> {
    let Args { models: mut named, model, hf_file, listening, mut engine, sweep } = args;
    named.extend(model.into_iter().map(|model| match &hf_file {
        Some(file) => format!("hf.co/{model}/{file}"),
        None => model,
    }));
    if sweep.bench_ctx.is_some() {
        engine.plain_by_default();
    }
    let needs_one = [
        (sweep.bench_ctx.is_some(), "--bench-ctx"),
        (listening.alias.is_some(), "--alias"),
        (engine.names_a_draft(), "--draft"),
    ];
    let flag = needs_one.iter().find(|(is_given, _)| *is_given).map(|(_, flag)| flag);
    let names = if named.is_empty() && flag.is_some() {
        installed_models(&engine, paths)?
    } else {
        named.clone()
    };
    if names.len() > 1
        && let Some(flag) = flag
    {
        bail!("{flag} is for one model; name one of {}", names.join(", "));
    }
    if let Some(frontiers) = sweep.bench_ctx {
        let SweepFlags { gen_tokens, repeat, prompt_file, compare, .. } = sweep;
        let (name, variants) = engine.resolve_each_variant(&names[0], paths)?;
        let name = listening.alias.unwrap_or(name);
        let options = sweep::Options { frontiers, gen_tokens, repeat, prompt_file, compare };
        let results = sweep::run(variants, &options)?;
        results.print(&name, sweep.format)?;
        return sweep.plot.map_or(Ok(()), |path| results.plot(&name, &path));
    }

    let start = || Roster::start(&names, listening.alias.clone(), engine.clone(), paths);
    let (mut roster, mut models) = start()?;
    if models.is_empty() && fetch_the_best(&engine, paths)? {
        (roster, models) = start()?;
    }
    let policy = Policy {
        unload_after: listening.unload_after.or(Some(UNLOAD_AFTER)),
        keeps_first: named.len() == 1 && listening.unload_after.is_none(),
        takes_any_name: names.len() == 1,
        roster: Some(Mutex::new(Box::new(roster))),
    };
    let runtime = signals::runtime()?;
    let outcome = runtime.block_on(serve(models, policy, named.len(), listening, engine, paths));
    // A thread may be waiting for the cache's lock, which another process holds.
    runtime.shutdown_timeout(GRACE);
    outcome
}

/// Returns whether the user has agreed to it. Otherwise the server starts empty, and can pull later.
fn fetch_the_best(engine: &EngineFlags, paths: &Paths) -> Result<bool> {
    match Best::find(engine) {
        Ok(best) if best.offer()? => return engine.resolve(&best.name, paths).map(|_| true),
        Ok(best) => warn!("{}", best.advice()),
        Err(error) => warn!("{error:#}"),
    }
    Ok(false)
}

/// The first `named` models are loaded at once.
async fn serve(
    models: Vec<Settings>,
    policy: Policy,
    named: usize,
    flags: Listening,
    engine: EngineFlags,
    paths: &Paths,
) -> Result<()> {
    let mut termination = Box::pin(signals::termination()?);
    let listener = TcpListener::bind((flags.host.trim_matches(['[', ']']), flags.port)).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {}:{}", flags.host, flags.port))?;
    let address = listener.local_addr()?;
    let is_loopback = address.ip().to_canonical().is_loopback();
    let keys = flags.keys.read()?;
    ensure!(
        is_loopback || !keys.is_empty() || flags.keys.no_api_key,
        "anyone who can reach {address} could use the model and read its prompts; give --api-key, or --no-api-key if that is what you want"
    );
    let common = models.first().cloned().map_or_else(|| engine.without_a_model(paths), Ok)?;
    let store = common.cache.as_ref().map(|cache| Store::new(&cache.folder, cache.bytes));
    let keys = Keys::new(keys, store.clone())?;
    if let Some((store, age)) = store.clone().zip(flags.cache_max_age) {
        std::thread::spawn(move || keep_expiring(&store, age));
    }
    let _announcement = servers::announce(address, paths).inspect_err(|error| {
        warn!("other commands will need --url to find this server: {error:#}")
    });
    let paths = paths.clone();
    let has_started = Arc::new(AtomicBool::new(false));
    let options = http::Options {
        has_started: Arc::clone(&has_started),
        access: Access { keys, origins: flags.allow_origin, hosts: flags.allow_host, is_loopback },
        max_queue: flags.max_queue,
        heartbeat_interval: flags.stream_keep_alive,
        client_timeout: flags.client_timeout,
        store,
        uploads: common.scratch_folder(),
        has_dashboard: !flags.no_ui,
        has_slots: !flags.no_slots,
        ranking: Some(Arc::new(move || choice::ranking(&engine.typed.of_the_machine().parse()?))),
        pull: Some(Arc::new(move |name, may_fetch, report| {
            pull_for_client(
                name,
                if may_fetch { Fetching::Latest(report) } else { Fetching::Nothing },
                &paths,
            )
        })),
    };
    let names = models.iter().map(|model| model.name.as_str()).collect::<Vec<_>>().join(", ");
    let names = if names.is_empty() { "no model yet".into() } else { names };
    let pool = Pool::new(models, policy);
    let first = pool.models().into_iter().take(named);
    let (close, closed) = oneshot::channel::<()>();
    let server =
        tokio::spawn(http::serve(listener, Arc::clone(&pool), options, async { _ = closed.await }));

    let serving = async {
        for model in first {
            pool.lease(&model).await?;
        }
        has_started.store(true, Ordering::Relaxed);
        info!("serving {names} at http://{address}");
        std::future::pending().await
    };
    let outcome = tokio::select! {
        () = &mut termination => {
            info!("saving and stopping");
            Ok(())
        }
        failure = serving => failure,
    };
    drop(close);
    tokio::select! {
        () = pool.close() => drop(tokio::time::timeout(GRACE, server).await),
        () = signals::termination()? => {}
    }
    outcome
}

fn keep_expiring(store: &Store, age: Duration) -> ! {
    loop {
        match store.expire(age, None) {
            Ok(0) => {}
            Ok(count) => {
                info!("removed conversations that were older than --cache-max-age: {count}")
            }
            Err(error) => warn!("cannot remove what is older than --cache-max-age: {error:#}"),
        }
        std::thread::sleep((age / 10).clamp(Duration::from_millis(250), Duration::from_secs(600)));
    }
}
