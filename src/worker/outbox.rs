//! Carries reports to the server on a thread of its own, since a socket can be full.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use serde::Serialize;

use super::weights::Weights;
use crate::shared::protocol::{Error, Report, RequestId};

enum Item {
    Lines(Vec<u8>),
    /// It is answered when all before it is written.
    Flush(Sender<()>),
}

#[derive(Clone)]
pub struct Outbox(Sender<Item>);

impl Outbox {
    /// Nothing leaves that may come from changed weights: the process ends instead.
    pub fn open(mut socket: UnixStream, weights: Arc<Weights>) -> Self {
        let (sender, items) = mpsc::channel();
        // A server that has gone is noticed by the thread that reads its commands.
        std::thread::spawn(move || {
            for item in items {
                match item {
                    Item::Lines(lines) if weights.are_unchanged() => _ = socket.write_all(&lines),
                    Item::Lines(_) => {
                        _ = socket.write_all(&line(&Report::WeightsChanged));
                        std::process::exit(0);
                    }
                    Item::Flush(waiter) => _ = waiter.send(()),
                }
            }
        });
        Self(sender)
    }

    pub fn send(&self, report: &Report) {
        _ = self.0.send(Item::Lines(line(report)));
    }

    pub fn reply(&self, id: RequestId, reply: Result<impl Serialize, Error>) {
        self.reply_all([(id, reply)]);
    }

    pub fn fail(&self, id: RequestId, error: Error) {
        self.send(&Report::Reply(id, Err(error)));
    }

    pub fn reply_all<T: Serialize>(
        &self,
        replies: impl IntoIterator<Item = (RequestId, Result<T, Error>)>,
    ) {
        let raw =
            |reply: T| serde_json::value::to_raw_value(&reply).expect("a reply is plain data");
        let mut lines = Vec::new();
        for (id, reply) in replies {
            lines.append(&mut line(&Report::Reply(id, reply.map(raw))));
        }
        if !lines.is_empty() {
            _ = self.0.send(Item::Lines(lines));
        }
    }

    /// For before the process ends.
    pub fn flush(&self) {
        let (waiter, flushed) = mpsc::channel();
        _ = self.0.send(Item::Flush(waiter));
        _ = flushed.recv_timeout(Duration::from_secs(2));
    }
}

fn line(report: &Report) -> Vec<u8> {
    let mut line = serde_json::to_vec(report).expect("a report is plain data");
    line.push(b'\n');
    line
}
