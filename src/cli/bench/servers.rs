//! `bench requests` and `bench concurrency`, which measure our own models or any other server.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use clap::ValueEnum;
use serde_json::json;

use super::measure;
use crate::bench::client::Target;
use crate::bench::concurrency::Prompts;
use crate::bench::{self, concurrency, fasta, requests};
use crate::cli::flags::{EngineFlags, MAX_TOKENS, MODEL_HELP, Output};
use crate::cli::local::Local;
use crate::cli::values::{count, plot_path};
use crate::shared::files;
use crate::shared::paths::Paths;

#[derive(clap::Args)]
struct Subjects {
    #[arg(value_name = "MODEL", help = MODEL_HELP, required_unless_present = "url")]
    models: Vec<String>,
    /// An OpenAI-compatible server; several take turns, and are compared in pairs
    #[arg(long)]
    url: Vec<String>,
    /// The model to ask for: one for all, one for each --url, or several on one [default: the first listed]
    #[arg(long, requires = "url", value_name = "NAME")]
    model: Vec<String>,
    #[arg(long, env = "LONGWICK_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// The longest reply
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count(1, MAX_TOKENS))]
    gen_tokens: usize,
    /// Runs to take the median of
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = count(1, 1000))]
    repeat: usize,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub struct RequestsArgs {
    #[command(flatten)]
    subjects: Subjects,
    /// [default: all]
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',')]
    cases: Vec<requests::Case>,
    /// Restart half-way through `agent`. For a --url, the shell runs COMMAND, with that address in $URL
    #[arg(long, value_name = "COMMAND", num_args = 0..=1)]
    restart: Option<Option<String>>,
    #[command(flatten)]
    engine: EngineFlags,
}

#[derive(clap::Args)]
pub struct ConcurrencyArgs {
    #[command(flatten)]
    subjects: Subjects,
    /// How many prompts to send at once
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1,2,4,8,16,32,64,128", value_parser = count(1, 1024))]
    levels: Vec<usize>,
    /// The length of each prompt
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = count(1, MAX_TOKENS))]
    words: usize,
    /// Raw text to continue instead; or FASTA, of which each client gets a part
    #[arg(long, alias = "fasta", value_name = "FILE", conflicts_with = "words")]
    prompt_file: Option<PathBuf>,
    /// The length of such a part
    #[arg(long, value_name = "N", default_value_t = 1080, requires = "prompt_file", value_parser = count(6, MAX_TOKENS))]
    bases: usize,
    /// The model or address that the others are compared with [default: the first]
    #[arg(long, value_name = "NAME")]
    baseline: Option<String>,
    /// Also draw the results
    #[arg(long, value_name = "FILE.svg", value_parser = plot_path)]
    plot: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineFlags,
}

pub fn requests(args: &RequestsArgs, paths: &Paths) -> Result<()> {
    let Subjects { gen_tokens, repeat, ref url, ref output, .. } = args.subjects;
    ensure!(
        url.is_empty() || args.restart != Some(None),
        "--restart needs a command to restart a --url"
    );
    let cases = if args.cases.is_empty() { requests::Case::value_variants() } else { &args.cases };
    let options = requests::Options { cases: cases.into(), repeat, gen_tokens };
    let command = args.restart.clone();
    let report = args.subjects.measure(&args.engine, paths, move |targets, unload| {
        let restart = |target: &Target| match command.as_ref().and_then(Option::as_ref) {
            Some(command) if !unload(target) => {
                let status = Command::new("sh")
                    .args(["-c", command])
                    .env("URL", &target.base_url)
                    .stdout(std::io::stderr())
                    .status()?;
                ensure!(status.success(), "the command of --restart ended with {status}");
                Ok(())
            }
            Some(_) => Ok(()),
            None => Ok(_ = unload(target)),
        };
        requests::run(targets, options, command.is_some().then_some(&restart))
    })?;
    report.print(output.format)
}

pub fn concurrency(args: &ConcurrencyArgs, paths: &Paths) -> Result<()> {
    let Subjects { gen_tokens, repeat, ref output, .. } = args.subjects;
    let prompts = match &args.prompt_file {
        Some(path) => {
            let text = files::read_text(path)?;
            fasta::prompts(path, &text, args.bases)?.map_or(Prompts::Text(text), Prompts::Dna)
        }
        None => Prompts::Chat(args.words),
    };
    let mut options = concurrency::Options {
        levels: args.levels.clone(),
        prompts,
        gen_tokens,
        repeat,
        baseline: 0,
    };
    let baseline = args.baseline.clone();
    let report = args.subjects.measure(&args.engine, paths, move |targets, _| {
        if let Some(name) = baseline {
            let is_named =
                |target: &Target| [&target.name, &target.model, &target.base_url].contains(&&name);
            options.baseline = targets
                .iter()
                .position(is_named)
                .with_context(|| format!("--baseline {name} is not among those measured"))?;
        }
        Ok(concurrency::run(targets, options))
    })?;
    bench::print(
        &report.table(),
        json!({"gen_tokens": gen_tokens, "repeats": repeat}),
        output.format,
    )?;
    args.plot.as_ref().map_or(Ok(()), |path| report.plot(path))
}

/// Unloads a target if it is one of our own, and returns whether it was.
type Unload<'a> = &'a dyn Fn(&Target) -> bool;

impl Subjects {
    /// Serves our own models while `benchmark` runs.
    fn measure<T: Send + 'static>(
        &self,
        engine: &EngineFlags,
        paths: &Paths,
        benchmark: impl FnOnce(Vec<Target>, Unload) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let models = self.models.iter().map(|model| Ok(engine.resolve(model, paths)?.1));
        let mut models: Vec<_> = models.collect::<Result<_>>()?;
        let scratch = crate::bench::scratch_folder(&engine.cache.path(paths))?;
        let caches = models.iter_mut().filter_map(|settings| settings.cache.as_mut());
        caches.for_each(|cache| cache.folder = scratch.path().into());
        let remote = self.remote()?;
        measure(async {
            let local = Local::start(models).await?;
            let url = local.url.clone();
            let key = local.key.clone();
            let pool = local.pool.clone();
            let runtime = tokio::runtime::Handle::current();
            let measured = tokio::task::spawn_blocking(move || {
                let own = pool
                    .models()
                    .into_iter()
                    .map(|model| Target::new(&url, Some(&model.name), Some(&key)));
                let targets = own.chain(remote.into_iter().map(Ok)).collect::<Result<_>>()?;
                benchmark(targets, &|target| {
                    let model =
                        pool.find(Some(&target.model)).ok().filter(|_| target.base_url == url);
                    model.map(|model| runtime.block_on(model.unload("to restart it"))).is_some()
                })
            });
            let result = measured.await?;
            local.pool.close().await;
            result
        })
    }

    fn remote(&self) -> Result<Vec<Target>> {
        let urls = self.url.len();
        let models = self.model.len();
        ensure!(
            urls <= 1 || models <= 1 || urls == models,
            "give one --model, or one for each --url"
        );
        let target = |at: usize| {
            let model = self.model.get(at).or(self.model.first()).map(String::as_str);
            let mut target =
                Target::new(&self.url[at.min(urls - 1)], model, self.api_key.as_deref())?;
            if urls > 1 || !self.models.is_empty() {
                target.name = format!("{} at {}", target.model, target.base_url);
            }
            Ok(target)
        };
        (0..urls.max(models)).map(target).collect()
    }
}
