//! A folder that holds all of one test's state, and commands that run in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

use super::card::{Card, MODULE};
use super::{Family, PATIENCE, Server, Tiny, Value};

pub struct Home {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
    has_cards: bool,
}

impl Home {
    /// The hub is out of reach until `HF_ENDPOINT` is set.
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let hub_cache = folder.path().join("hub").display().to_string();
        let variables = vec![
            ("HF_HUB_CACHE", hub_cache),
            ("HF_HUB_OFFLINE", "1".into()),
            // The developer's own models and servers stay out of sight.
            ("HOME", folder.path().display().to_string()),
            ("OLLAMA_MODELS", folder.path().join("ollama").display().to_string()),
            ("LONGWICK_URL", String::new()),
        ];
        Self { folder, variables, has_cards: false }
    }

    /// With the model as `tiny.gguf`.
    pub fn with(model: &Tiny) -> Self {
        let home = Self::new();
        model.write(&home.path("tiny.gguf"));
        home
    }

    pub fn of(family: Family) -> Self {
        Self::with(&Tiny::of(family))
    }

    pub fn set(mut self, variable: &'static str, value: &str) -> Self {
        self.variables.push((variable, value.into()));
        self
    }

    /// Every command that computes then has simulated cards of these sizes.
    pub fn with_cards(self, mib: &[u64]) -> Self {
        let sizes: Vec<_> = mib.iter().map(u64::to_string).collect();
        let panels = self.folder.path().display().to_string();
        Self { has_cards: !mib.is_empty(), ..self }
            .set("LONGWICK_SIMULATED_MIB", &sizes.join(","))
            .set("LONGWICK_SIMULATED_PANELS", &panels)
    }

    pub fn card(&self, index: usize) -> Card {
        Card::open(self.path(&format!("SIM{index}")))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// `arguments` are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_longwick"));
        command.args(arguments.split_whitespace()).current_dir(self.folder.path());
        let computes = ["serve", "run", "plan", "bench", "doctor", "oracle"]
            .map(|name| arguments.starts_with(name));
        if self.has_cards && computes.contains(&true) {
            command.args(["--backend-module", &MODULE]);
        }
        command.env("LONGWICK_HOME", self.folder.path()).env_remove("LONGWICK_API_KEY");
        command.envs(self.variables.iter().cloned()).stdin(Stdio::null());
        command
    }

    /// What a command that succeeds prints.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        let Output { status, stdout, stderr } = self.command(arguments).output().unwrap();
        assert!(status.success(), "{arguments}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --format json"))).unwrap()
    }

    /// The error of a command that fails, from `error:` on.
    #[track_caller]
    pub fn fail(&self, arguments: &str) -> String {
        let Output { status, stderr, .. } = self.command(arguments).output().unwrap();
        let stderr = String::from_utf8(stderr).unwrap();
        assert!(matches!(status.code(), Some(1 | 2)), "{arguments}: {status}: {stderr}");
        stderr[stderr.find("error: ").expect("an error is printed")..].trim().to_owned()
    }

    /// Serves `tiny.gguf`.
    pub fn serve(&self, flags: &str) -> Server {
        Server::start(self, &format!("tiny.gguf {flags}"))
    }

    /// `arguments` follow `serve`. Each process may take 2 GiB, so that a runaway fails the test
    /// and not the machine.
    pub fn serve_capped(&self, arguments: &str) -> Server {
        let plain = self.command(&format!("serve {arguments} --port 0 --threads 1"));
        let mut capped = Command::new("sh");
        capped
            .args(["-c", r#"ulimit -d 2097152; exec "$@""#, "sh"])
            .arg(plain.get_program())
            .args(plain.get_args());
        capped.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
        capped.env_remove("LONGWICK_API_KEY").current_dir(self.folder.path()).stdin(Stdio::null());
        Server::start_within(PATIENCE, capped)
    }

    /// The cache's entries, without its index.
    pub fn entries(&self) -> Vec<PathBuf> {
        let mut files = files(&self.path("cache/v1"));
        files.retain(|file| file.extension().is_some_and(|extension| extension == "kv"));
        files
    }

    /// How many recordings lie on the disk.
    pub fn uploads(&self) -> usize {
        files(&self.path("cache")).iter().filter(|file| file.is_file()).count()
    }

    pub fn cache_bytes(&self) -> u64 {
        let sizes =
            files(&self.path("cache/v1")).into_iter().filter_map(|file| file.metadata().ok());
        sizes.map(|file| file.len()).sum()
    }
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}
