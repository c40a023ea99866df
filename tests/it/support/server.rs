//! A running `longwick serve`, and an HTTP client for it.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ureq::http::{Request, Response};
use ureq::{Agent, Body, BodyReader};

use super::{Home, PATIENCE, Value, json, wait_until, with};

pub struct Server {
    child: Child,
    log: Arc<Mutex<String>>,
    agent: Agent,
    pub url: String,
}

/// Server-sent events, or lines of JSON.
pub struct Stream(Lines<BufReader<BodyReader<'static>>>);

/// A client that sends a key.
pub struct Signed<'a> {
    server: &'a Server,
    key: &'a str,
}

impl Signed<'_> {
    pub fn call(&self, method: &str, path: &str, body: &Value) -> (u16, Value) {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.server.url));
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = request.header("x-api-key", self.key).body(body).unwrap();
        let mut response = self.server.agent.run(request).unwrap();
        (response.status().as_u16(), response.body_mut().read_json().unwrap())
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: &Value) -> Value {
        let (status, answer) = self.call("POST", path, body);
        assert_eq!(status, 200, "{answer}");
        answer
    }

    pub fn get(&self, path: &str) -> Value {
        self.call("GET", path, &Value::Null).1
    }

    pub fn wait_until_saved(&self) {
        wait_until("all is saved", || self.get("/kv")["models"][0]["write_queue_bytes"] == 0);
    }
}

impl Server {
    pub fn signed<'a>(&'a self, key: &'a str) -> Signed<'a> {
        Signed { server: self, key }
    }

    pub fn start(home: &Home, arguments: &str) -> Self {
        Self::start_within(
            PATIENCE,
            home.command(&format!("serve {arguments} --port 0 --threads 1")),
        )
    }

    /// `patience` is for each request.
    pub fn start_within(patience: Duration, mut command: Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let log = Arc::new(Mutex::new(String::new()));
        let lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let sink = Arc::clone(&log);
        std::thread::spawn(move || {
            lines.map_while(Result::ok).for_each(|line| *sink.lock().unwrap() += &(line + "\n"));
        });
        let config = Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(patience)).build().into();
        let mut server = Self { child, log, agent, url: String::new() };
        wait_until("the server is ready", || {
            assert!(server.child.try_wait().unwrap().is_none(), "the server ended");
            server.log().contains(" at http://")
        });
        let log = server.log();
        let address = log.split(" at http://").nth(1).unwrap().lines().next().unwrap();
        server.url = format!("http://{}", address.replace("0.0.0.0", "127.0.0.1"));
        server
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn wait_for_log(&self, part: &str) {
        wait_until(&format!("the log says `{part}`"), || self.log().contains(part));
    }

    pub fn get_with(&self, path: &str, headers: &[(&str, &str)]) -> Response<Body> {
        let request = self.agent.get(format!("{}{path}", self.url));
        headers.iter().fold(request, |request, &(k, v)| request.header(k, v)).call().unwrap()
    }

    pub fn get(&self, path: &str) -> Value {
        self.get_with(path, &[]).body_mut().read_json().unwrap()
    }

    pub fn text(&self, path: &str) -> String {
        self.get_with(path, &[]).body_mut().read_to_string().unwrap()
    }

    pub fn delete(&self, path: &str) -> Value {
        self.agent
            .delete(format!("{}{path}", self.url))
            .call()
            .unwrap()
            .body_mut()
            .read_json()
            .unwrap()
    }

    pub fn send(&self, path: &str, body: &str) -> Response<Body> {
        self.agent.post(format!("{}{path}", self.url)).send(body).unwrap()
    }

    pub fn send_as(&self, path: &str, content_type: &str, body: &[u8]) -> Response<Body> {
        self.agent
            .post(format!("{}{path}", self.url))
            .content_type(content_type)
            .send(body)
            .unwrap()
    }

    pub fn try_post(&self, path: &str, body: &Value) -> (u16, Value) {
        let mut response = self.send(path, &body.to_string());
        let answer = response.body_mut().with_config().limit(u64::MAX).read_json().unwrap();
        (response.status().as_u16(), answer)
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: &Value) -> Value {
        let (status, answer) = self.try_post(path, body);
        assert_eq!(status, 200, "{answer}");
        answer
    }

    /// The `error` of a request that must fail with `status`.
    #[track_caller]
    pub fn refusal(&self, path: &str, body: &Value, status: u16) -> Value {
        let (actual, answer) = self.try_post(path, body);
        assert_eq!(actual, status, "{answer}");
        answer["error"].clone()
    }

    #[track_caller]
    pub fn stream(&self, path: &str, body: &Value) -> Stream {
        let response = self.send(path, &with(body.clone(), json!({"stream": true})).to_string());
        assert_eq!(response.status(), 200);
        Stream(BufReader::new(response.into_body().into_reader()).lines())
    }

    /// The first model's account at `/kv`.
    pub fn ledger(&self) -> Value {
        self.get("/kv")["models"][0].clone()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn worker_pids(&self) -> Vec<u32> {
        let found = Command::new("pgrep").args(["-P", &self.pid().to_string()]).output().unwrap();
        String::from_utf8(found.stdout).unwrap().lines().map(|pid| pid.parse().unwrap()).collect()
    }

    /// The anonymous memory of all its processes; zero on a system without /proc.
    pub fn private_kib(&self) -> u64 {
        let pids = self.worker_pids().into_iter().chain([self.pid()]);
        pids.filter_map(|pid| status_kib(pid, "RssAnon:")).sum()
    }

    /// Returns how many there were.
    pub fn kill_workers(&self) -> usize {
        self.signal_workers("KILL")
    }

    pub fn signal_workers(&self, name: &str) -> usize {
        self.worker_pids().into_iter().map(|pid| signal(name, pid)).count()
    }

    pub fn wait_until_saved(&self) {
        self.signed("").wait_until_saved();
    }

    /// Stops it in good order, and returns its log.
    pub fn stop(mut self) -> String {
        signal("TERM", self.pid());
        wait_until("the server ends", || self.child.try_wait().unwrap().is_some());
        assert!(self.child.wait().unwrap().success());
        wait_until("the log ends", || Arc::strong_count(&self.log) == 1);
        self.log()
    }
}

/// As `kill -9` of every process.
impl Drop for Server {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            signal("STOP", self.pid());
            self.kill_workers();
            _ = self.child.kill();
            _ = self.child.wait();
            // A worker holds its memory on a card until it has gone, and its end of the log with it.
            for _ in (0..500).take_while(|_| Arc::strong_count(&self.log) > 1) {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        }
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        }
    }
}

/// A figure from Linux's account of a process.
pub fn status_kib(pid: u32, label: &str) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.split_once(label)?.1.split_whitespace().next()?.parse().ok()
}

fn signal(name: &str, pid: u32) {
    Command::new("kill").args([format!("-{name}"), pid.to_string()]).output().unwrap();
}

impl Iterator for Stream {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let is_data = |line: &String| !line.is_empty() && !line.starts_with("event: ");
        let line = self.0.by_ref().map(Result::unwrap).find(is_data)?;
        let data = line.strip_prefix("data: ").unwrap_or(&line);
        (data != "[DONE]").then(|| serde_json::from_str(data).expect("every chunk is JSON"))
    }
}
