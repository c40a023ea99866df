//! A repository on the Hugging Face hub, and its folder in the cache that other programs share.

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use directories::BaseDirs;
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::paths::variable;

const MAX_PAGES: usize = 50;

pub struct Repo {
    name: String,
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    agent: Agent,
}

pub struct Listing {
    pub commit: String,
    pub files: Vec<RemoteFile>,
}

#[derive(Deserialize)]
pub struct RemoteFile {
    #[serde(rename = "type")]
    kind: String,
    pub path: String,
    #[serde(default)]
    pub size: u64,
    /// Git's SHA-1 of the blob.
    oid: String,
    pub lfs: Option<Large>,
}

#[derive(Deserialize)]
pub struct Large {
    /// SHA-256 of the content.
    oid: String,
}

impl RemoteFile {
    pub fn hash(&self) -> &str {
        self.lfs.as_ref().map_or(&self.oid, |large| &large.oid)
    }
}

pub fn is_repo_name(name: &str) -> bool {
    let is_word = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, repo)| is_word(owner) && is_word(repo))
}

impl Repo {
    /// Reads the variables that Hugging Face's own tools read.
    pub fn from_env(name: &str) -> Result<Self> {
        let usual = || {
            variable("XDG_CACHE_HOME")
                .map(PathBuf::from)
                .or_else(|| Some(BaseDirs::new()?.home_dir().join(".cache")))
        };
        let home =
            variable("HF_HOME").map(PathBuf::from).or_else(|| Some(usual()?.join("huggingface")));
        let home = home.context("there is no home folder; set HF_HOME")?;
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let config = Agent::config_builder()
            .user_agent(concat!("longwick/", env!("CARGO_PKG_VERSION")))
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .http_status_as_error(false)
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_per_read(Some(Duration::from_secs(120)));
        Ok(Self {
            name: name.to_owned(),
            cache: std::path::absolute(
                variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from),
            )?,
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.map(|token| token.trim().to_owned()),
            agent: config.build().into(),
        })
    }

    /// The files of the main branch. Names and hashes become paths, so they are checked here.
    pub fn list(&self) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let api = format!("{}/api/models/{}", self.endpoint, self.name);
        let revision = self.get(&format!("{api}/revision/main"), 0)?.body_mut().read_json();
        let Revision { sha: commit } = revision.context("the hub's answer names no commit")?;
        ensure!(is_hash(&commit), "the hub named a malformed commit");

        let mut files: Vec<RemoteFile> = Vec::new();
        let mut next = Some(format!("{api}/tree/{commit}?recursive=true"));
        for _ in 0..MAX_PAGES {
            let Some(url) = next else { break };
            let mut page = self.get(&url, 0)?;
            next = next_page(&page).map(|query| format!("{api}/tree/{commit}?{query}"));
            files.extend(
                page.body_mut().read_json::<Vec<_>>().context("the hub's listing is malformed")?,
            );
        }
        files.retain(|file| file.kind == "file");
        for file in &files {
            let stays_inside =
                Path::new(&file.path).components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(
                stays_inside && is_hash(file.hash()),
                "the hub listed an unsafe file: {:?}",
                file.path
            );
        }
        Ok(Listing { commit, files })
    }

    /// Asks for a file from byte `offset` on. The hub may send all of it anyway.
    pub fn open(&self, commit: &str, path: &str, offset: u64) -> Result<Response<Body>> {
        const KEPT: &percent_encoding::AsciiSet =
            &percent_encoding::NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
        let path = percent_encoding::utf8_percent_encode(path, KEPT);
        self.get(&format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.name), offset)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.cache.join(self.folder_name()).join("blobs").join(hash)
    }

    pub fn lock_path(&self, hash: &str) -> PathBuf {
        self.cache.join(".locks").join(self.folder_name()).join(format!("{hash}.lock"))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.cache.join(self.folder_name()).join("snapshots").join(commit)
    }

    pub fn main_snapshot(&self) -> Option<PathBuf> {
        Some(self.snapshot(fs::read_to_string(self.refs().join("main")).ok()?.trim()))
    }

    pub fn set_main(&self, commit: &str) -> Result<()> {
        fs::create_dir_all(self.refs())?;
        Ok(fs::write(self.refs().join("main"), commit)?)
    }

    fn refs(&self) -> PathBuf {
        self.cache.join(self.folder_name()).join("refs")
    }

    fn folder_name(&self) -> String {
        format!("models--{}", self.name.replace('/', "--"))
    }

    fn get(&self, url: &str, offset: u64) -> Result<Response<Body>> {
        let offline = variable("HF_HUB_OFFLINE")
            .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        ensure!(!offline, "it is not here, and HF_HUB_OFFLINE is set");
        let mut request = self.agent.get(url);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if offset > 0 {
            request = request.header("Range", format!("bytes={offset}-"));
        }
        let response = request.call().with_context(|| format!("cannot reach {}", self.endpoint))?;
        match response.status().as_u16() {
            200..300 => Ok(response),
            status @ (401 | 403) => bail!(
                "the hub refused ({status}): check the name; a private or gated repository needs HF_TOKEN"
            ),
            404 => bail!("the hub has no such repository or file (404)"),
            _ => bail!("the hub answered {}", response.status()),
        }
    }
}

fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Only the query of the next page's link is used, so the token goes to no other host.
fn next_page(response: &Response<Body>) -> Option<String> {
    let link = response
        .headers()
        .get("link")?
        .to_str()
        .ok()?
        .split(',')
        .find(|link| link.contains("rel=\"next\""))?;
    Some(link.split_once('?')?.1.split_once('>')?.0.to_owned())
}
