//! A repository on the Hugging Face hub.

mod cache;
mod client;
pub mod download;
mod reference;

use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::Body;
use ureq::http::Response;

pub use self::cache::{CachedRepo, linked_hash};
use self::client::Client;
pub use self::client::{go_offline, is_offline};
pub use self::reference::Reference;

const MAX_PAGES: usize = 50;

/// As it is at one commit.
pub struct Repo {
    name: String,
    client: Client,
    pub cache: CachedRepo,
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

impl Repo {
    /// Names and hashes become paths, so they are checked here.
    pub fn list(reference: &Reference) -> Result<Self> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let client = Client::from_env()?;
        let api = format!("/api/models/{}", reference.repo);
        let revision = format!("{api}/revision/{}", reference.revision.replace('/', "%2F"));
        let (Revision { sha: commit }, _) = client.get_json(&revision)?;
        ensure!(is_hash(&commit), "the hub named a malformed commit");

        let mut files: Vec<RemoteFile> = Vec::new();
        let mut next = Some("recursive=true".to_owned());
        for _ in 0..MAX_PAGES {
            let Some(query) = next else { break };
            let page: Vec<_>;
            (page, next) = client.get_json(&format!("{api}/tree/{commit}?{query}"))?;
            files.extend(page);
        }
        files.retain(|file| file.kind == "file");
        // The hub hides the hashes from one who may not download the files.
        if files.iter().any(|file| file.hash().starts_with('*')) {
            return Err(client.gated().into());
        }
        for file in &files {
            let stays_inside =
                Path::new(&file.path).components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(
                stays_inside && is_hash(file.hash()),
                "the hub listed an unsafe file: {:?}",
                file.path
            );
        }
        let name = reference.repo.clone();
        let cache = CachedRepo::of(&reference.repo)?;
        Ok(Self { name, client, cache, commit, files })
    }

    pub fn file(&self, path: &str) -> Result<&RemoteFile> {
        self.files.iter().find(|file| file.path == path).with_context(|| format!("it lacks {path}"))
    }

    pub fn names(&self) -> Vec<String> {
        self.files.iter().map(|file| file.path.clone()).collect()
    }

    pub fn snapshot(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// The file that has the name of a link in any of its snapshots.
    pub fn file_at(&self, link: &Path) -> Option<&RemoteFile> {
        let (_, snapshot) = CachedRepo::holding(link)?;
        self.files.iter().find(|file| snapshot.join(&file.path) == link)
    }

    /// Whether such a link is to the file as it is now.
    pub fn is_current(&self, link: &Path) -> bool {
        link.starts_with(self.snapshot())
            || self
                .file_at(link)
                .is_some_and(|file| linked_hash(link).as_deref() == Some(file.hash()))
    }

    /// The hub may send all of the file anyway, and then its status is not 206.
    fn open(&self, path: &str, bytes: Option<Range<u64>>) -> Result<Response<Body>> {
        const KEPT: &AsciiSet =
            &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
        let path = utf8_percent_encode(path, KEPT);
        self.client.get(&format!("/{}/resolve/{}/{path}", self.name, self.commit), bytes)
    }
}

fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
