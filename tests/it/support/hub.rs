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
    pub token: Option<String>,
    /// Sends nothing of a file beyond this byte.
    pub breaks_at: Option<usize>,
    pub corrupts: bool,
    /// The path and the first byte asked for.
    pub requests: Vec<(String, usize)>,
}

pub struct Hub {
    url: String,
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
        home.set("NO_PROXY", "127.0.0.1").set("HF_TOKEN", "")
    }
}

impl State {
    fn answer(&mut self, mut client: TcpStream) {
        let lines = BufReader::new(&client).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |start: &str| head.iter().find_map(|line| line.strip_prefix(start));
        let path = head[0].split(' ').nth(1).unwrap();
        let from =
            header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        self.requests.push((path.to_owned(), from));

        let file = path.strip_prefix(&format!("/owner/repo/resolve/{COMMIT}/"));
        let mut unsent = 0;
        let (status, body) = match file.and_then(|file| self.files.get(file)) {
            _ if self.token.is_some()
                && header("authorization: Bearer ") != self.token.as_deref() =>
            {
                (401, Vec::new())
            }
            Some(content) => {
                unsent = self.breaks_at.map_or(0, |at| content.len().saturating_sub(at));
                let damage = u8::from(self.corrupts);
                (
                    if from > 0 { 206 } else { 200 },
                    content[from..].iter().map(|b| b ^ damage).collect(),
                )
            }
            None if path == "/api/models/owner/repo/revision/main" => {
                (200, json!({"sha": COMMIT}).to_string().into())
            }
            None if path.starts_with("/api/models/owner/repo/tree/") => {
                (200, self.listing().to_string().into())
            }
            None => (404, Vec::new()),
        };
        let length = body.len();
        _ = write!(
            client,
            "HTTP/1.1 {status} -\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n"
        );
        _ = client.write_all(&body[..length.saturating_sub(unsent)]);
    }

    fn listing(&self) -> Value {
        let describe = |(path, content): (&String, &Vec<u8>)| {
            json!({"type": "file", "path": path, "size": content.len(), "oid": COMMIT,
                "lfs": {"oid": hex::encode(Sha256::digest(content))}})
        };
        self.files.iter().map(describe).collect()
    }
}
