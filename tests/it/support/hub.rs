//! A mock of the Hugging Face hub on loopback, with one repository: `owner/repo`.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use sha2::{Digest, Sha256};

use super::{Home, Value, json};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// Of the main branch, once it has moved on from `COMMIT`. The branch `old` stays there.
    pub commit: Option<String>,
    /// The repository is gated, and this token opens it. Any other is refused on every route.
    pub token: Option<String>,
    /// So many requests are answered with a 429.
    pub throttled: usize,
    /// So many requests for the list of files are dropped unanswered.
    pub dropped_listings: usize,
    /// Stands in the listing for each file's own.
    pub size: Option<u64>,
    pub sent_bytes: usize,
    /// Sends nothing of a file beyond this byte.
    pub breaks_at: Option<usize>,
    pub corrupts: bool,
    /// The path and the first byte asked for.
    pub requests: Vec<(String, usize)>,
}

pub struct Hub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn with<const N: usize>(files: [(&str, Vec<u8>); N]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let files = files.map(|(name, content)| (name.to_owned(), content)).into();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let shared = Arc::clone(&state);
        std::thread::spawn(move || {
            listener.incoming().for_each(|client| shared.lock().unwrap().answer(client.unwrap()));
        });
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn home(&self) -> Home {
        let home = Home::new().set("HF_ENDPOINT", &self.url).set("HF_HUB_OFFLINE", "0");
        home.set("no_proxy", "127.0.0.1").set("HF_TOKEN", "")
    }
}

impl State {
    fn answer(&mut self, mut client: TcpStream) {
        let lines = BufReader::new(&client).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |start: &str| head.iter().find_map(|line| line.strip_prefix(start));
        let path = head[0].split(' ').nth(1).unwrap();
        let range = header("range: bytes=").and_then(|range| range.split_once('-'));
        let from = range.map_or(0, |(from, _)| from.parse().unwrap());
        let last = range.and_then(|(_, last)| last.parse::<usize>().ok());
        self.requests.push((path.to_owned(), from));

        if path.contains("/tree/") && self.dropped_listings > 0 {
            self.dropped_listings -= 1;
            return;
        }
        let file = path.strip_prefix("/owner/repo/resolve/").and_then(|rest| rest.split_once('/'));
        let token = header("authorization: Bearer ");
        let is_throttled = self.throttled > 0;
        self.throttled = self.throttled.saturating_sub(1);
        let mut unsent = 0;
        let mut more = "";
        let revision = |commit: &str| (200, json!({"sha": commit}).to_string().into());
        let (status, body) = match file.and_then(|(_, file)| self.files.get(file)) {
            _ if is_throttled => {
                more = "retry-after: 0\r\n";
                (429, Vec::new())
            }
            _ if token.is_some() && token != self.token.as_deref() => (401, Vec::new()),
            Some(_) if self.token.is_some() && token.is_none() => {
                more = "x-error-code: GatedRepo\r\n";
                (401, Vec::new())
            }
            Some(content) => {
                unsent = self.breaks_at.map_or(0, |at| content.len().saturating_sub(at));
                let damage = u8::from(self.corrupts);
                let wanted = &content[from..last.map_or(content.len(), |last| last + 1)];
                (
                    if range.is_some() { 206 } else { 200 },
                    wanted.iter().map(|b| b ^ damage).collect(),
                )
            }
            None => match path.trim_start_matches("/api/models/owner/repo/") {
                "revision/main" => revision(self.commit.as_deref().unwrap_or(COMMIT)),
                "revision/old" => revision(COMMIT),
                route if route.starts_with("tree/") => {
                    (200, self.listing(token).to_string().into())
                }
                _ => (404, Vec::new()),
            },
        };
        let length = body.len();
        self.sent_bytes += length;
        _ = write!(
            client,
            "HTTP/1.1 {status} -\r\n{more}content-length: {length}\r\nconnection: close\r\n\r\n"
        );
        _ = client.write_all(&body[..length.saturating_sub(unsent)]);
    }

    fn listing(&self, token: Option<&str>) -> Value {
        let is_masked = self.token.is_some() && token.is_none();
        let describe = |(path, content): (&String, &Vec<u8>)| {
            json!({"type": "file", "path": path, "size": self.size.unwrap_or(content.len() as u64), "oid": COMMIT,
                "lfs": {"oid": if is_masked { "*".repeat(64) } else { hex::encode(Sha256::digest(content)) }}})
        };
        self.files.iter().map(describe).collect()
    }
}
