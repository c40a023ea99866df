//! `bench agent --like`: a day in the shape of a real agent's requests, over HTTP and in its dialect.
//!
//! The agent reads twenty files, loads a tool, is asked a second question after a restart, compacts
//! its history, and starts again in a second repository.

mod shapes;

use anyhow::{Context as _, Result};
use serde_json::Value;

pub use self::shapes::Agent;
use self::shapes::{Session, Wish};
use crate::shared::report::{Cell, Table};

const FILES: usize = 20;
const KINDS: [&str; 7] =
    ["first", "turn", "tool loaded", "after a restart", "side", "compaction", "second repository"];

pub trait Server {
    fn post(&self, path: &'static str, body: Value) -> Result<Value>;
    fn get(&self, path: &'static str) -> Result<Value>;
    fn restart(&self);
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    First,
    Turn,
    ToolLoaded,
    AfterRestart,
    Side,
    Compaction,
    SecondRepository,
}

#[derive(Clone, Copy, Default)]
struct Cost {
    requests: u64,
    computed_tokens: u64,
    /// Those at places that the agent's last request had computed too.
    recomputed_tokens: u64,
}

struct Day<'a> {
    server: &'a dyn Server,
    /// How many tokens the agent's last request left in the cache.
    known: u64,
    costs: [Cost; KINDS.len()],
}

/// The conversation reaches about so many `tokens` before it is compacted.
pub fn run(server: &dyn Server, agent: Agent, tokens: usize) -> Result<Table> {
    let sample = serde_json::json!({"content": super::text::prose(1000, 0)});
    let per_thousand = server.post("/tokenize", sample)?["count"].as_u64().context("no count")?;
    let words = tokens * 1000 / per_thousand as usize;
    let mut day = Day { server, known: 0, costs: Default::default() };

    let mut session = day.open(agent, words, 1)?;
    day.ask(&mut session, Kind::First, Wish::Read)?;
    for file in 1..FILES {
        let kind = match file {
            3 => day.ask(&mut session, Kind::Turn, Wish::LoadTool).map(|()| Kind::ToolLoaded)?,
            12 => {
                day.ask(&mut session, Kind::Turn, Wish::Answer)?;
                server.restart();
                session.ask("Go on with the rest.");
                Kind::AfterRestart
            }
            _ => Kind::Turn,
        };
        day.ask(&mut session, kind, Wish::Read)?;
    }
    day.ask(&mut session.summarising(), Kind::Compaction, Wish::Answer)?;
    session.compact();
    day.ask(&mut session, Kind::Compaction, Wish::Read)?;
    day.ask(&mut session, Kind::Turn, Wish::Answer)?;

    let mut second = day.open(agent, words, 2)?;
    day.ask(&mut second, Kind::SecondRepository, Wish::Read)?;
    Ok(table(&day.costs))
}

impl Day<'_> {
    fn open(&mut self, agent: Agent, words: usize, repository: u64) -> Result<Session> {
        let session = Session::new(agent, words, FILES, repository);
        if let Some(mut title) = session.side_request() {
            self.ask(&mut title, Kind::Side, Wish::Answer)?;
        }
        Ok(session)
    }

    fn ask(&mut self, session: &mut Session, kind: Kind, wish: Wish) -> Result<()> {
        let reply = self.server.post(session.route(), session.request(wish))?;
        session.take(&reply, wish);
        let activity = self.server.get("/activity")?;
        let count =
            |name: &str| activity["requests"][0]["usage"][name].as_u64().context("no usage");
        let prompt = count("prompt_tokens")?;
        let cached = count("cached_tokens")?;
        // The last token of a reply is never computed.
        let total = prompt + count("completion_tokens")? - 1;
        let cost = &mut self.costs[kind as usize];
        cost.requests += 1;
        cost.computed_tokens += total - cached;
        if kind != Kind::Side {
            cost.recomputed_tokens += self.known.min(prompt).saturating_sub(cached);
            self.known = total;
        }
        Ok(())
    }
}

fn table(costs: &[Cost]) -> Table {
    let row = |(kind, cost): (&str, &Cost)| {
        let counts = [cost.requests, cost.computed_tokens, cost.recomputed_tokens];
        [Cell::text(kind)].into_iter().chain(counts.map(Cell::Count)).collect()
    };
    Table {
        columns: vec!["kind", "requests", "computed_tokens", "recomputed_tokens"],
        rows: KINDS.into_iter().zip(costs).filter(|(_, cost)| cost.requests > 0).map(row).collect(),
    }
}
