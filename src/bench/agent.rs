//! `bench agent`: an agent's day, and what it costs beside the computing that cannot be avoided.
//!
//! One conversation grows turn by turn. Short side requests come between its turns; it pauses twice
//! and is restarted once; and at the end it is compacted, and goes on.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use tracing::info;

use super::text;
use crate::server::pool::Worker;
use crate::shared::cache::Store;
use crate::shared::protocol::{
    CacheSettings, Chat, Event, Ledger, Message, Piece, PromptCell, PromptInput, Request, Role,
    Settings, Token, Usage, common_prefix,
};
use crate::shared::report::{Cell, Table};

const REPLY_TOKENS: usize = 48;
const TURNS_FOR_A_SIDE_REQUEST: usize = 10;
const KINDS: [&str; 6] =
    ["first", "turn", "side", "after a pause", "after a restart", "compaction"];

pub struct Options {
    pub tokens: usize,
    pub turns: usize,
    pub pause: Duration,
}

#[derive(Clone, Copy)]
enum Kind {
    First,
    Turn,
    Side,
    AfterPause,
    AfterRestart,
    Compaction,
}

#[derive(Clone, Copy, Default)]
struct Cost {
    requests: usize,
    computed_tokens: usize,
    /// Those that an earlier request had computed too.
    recomputed_tokens: usize,
    restored_bytes: u64,
    written_bytes: u64,
    device_copies: u64,
    device_copy_bytes: u64,
    longest_pause_ms: f64,
}

struct Day {
    settings: Settings,
    worker: Arc<Worker>,
    /// After the latest request.
    ledger: Ledger,
    /// Every reply is this token over and over, so that any model will do.
    letter: Token,
    tokens_per_word: f64,
    /// What has been computed, without the sequences that others continue.
    known: Vec<Vec<PromptCell>>,
    costs: [Cost; KINDS.len()],
    next_seed: u64,
}

pub async fn run(settings: Settings, beside: &Path, options: &Options) -> Result<Table> {
    let Options { tokens, turns, pause } = *options;
    let folder = super::scratch_folder(beside)?;
    let cache =
        settings.cache.clone().map(|cache| CacheSettings { folder: folder.path().into(), ..cache });
    let mut day = Day::start(Settings { cache, logs_requests: false, ..settings }, tokens).await?;
    let row_bytes = day.row_bytes().await?;

    let system = day.message(Role::System, tokens / 8);
    let mut history = vec![system.clone()];
    let mut length = tokens / 8;
    for turn in 0..turns {
        let kind = match turn {
            0 => Kind::First,
            _ if turn == turns * 3 / 4 => day.restart().await.map(|()| Kind::AfterRestart)?,
            _ if turn == turns / 2 || turn == turns * 7 / 8 => {
                tokio::time::sleep(pause).await;
                Kind::AfterPause
            }
            _ => Kind::Turn,
        };
        let share = tokens.saturating_sub(length) / (turns - turn);
        length = day.take_turn(kind, &mut history, share.saturating_sub(REPLY_TOKENS)).await?;
        if (turn + 1) % TURNS_FOR_A_SIDE_REQUEST == 0 {
            info!("turn {} of {turns}, at {length} tokens", turn + 1);
            let mut side = vec![day.message(Role::System, 100)];
            day.take_turn(Kind::Side, &mut side, 200).await?;
        }
    }
    let mut history = vec![system];
    day.take_turn(Kind::Compaction, &mut history, tokens / 32).await?;
    for _ in 0..turns / 20 {
        day.take_turn(Kind::Turn, &mut history, tokens / turns).await?;
    }
    day.worker.stop().await;
    Ok(table(&day.costs, row_bytes))
}

impl Day {
    async fn start(settings: Settings, tokens: usize) -> Result<Self> {
        let worker = Worker::start(settings.clone());
        let context = worker.ready().await?.context_tokens;
        ensure!(
            tokens + tokens / 50 < context,
            "a day of {tokens} tokens needs a little more than that, but the context has {context}; lower --tokens"
        );
        let tokenize = |text: String| worker.tokenize(text, false);
        let letter = *tokenize("a".into()).await?.last().context("this model cannot spell")?;
        let tokens_per_word = tokenize(text::prose(1000, 0)).await?.len() as f64 / 1000.0;
        let (ledger, known, costs) = Default::default();
        Ok(Self { settings, worker, ledger, letter, tokens_per_word, known, costs, next_seed: 0 })
    }

    /// What a token adds to a sequence that is shorter than any window: a row in every layer.
    async fn row_bytes(&mut self) -> Result<u64> {
        let mut sizes = [0; 2];
        for (size, length) in sizes.iter_mut().zip([1, 2]) {
            let prompt = PromptInput::Tokens(vec![self.letter; length]);
            let request =
                Request { max_tokens: Some(1), cache_prompt: false, ..Request::new([prompt]) };
            *size = super::finish(&self.worker, request).await?.stats.kv_bytes;
        }
        self.ledger = self.settled_ledger().await?;
        Ok(sizes[1] - sizes[0])
    }

    async fn restart(&mut self) -> Result<()> {
        let cache = self.settings.cache.as_ref();
        let stored =
            || cache.and_then(|cache| Store::new(&cache.folder, 0).used_bytes().ok()).unwrap_or(0);
        let before = stored();
        self.worker.stop().await;
        self.costs[Kind::AfterRestart as usize].written_bytes += stored().saturating_sub(before);
        self.worker = Worker::start(self.settings.clone());
        self.ledger = Ledger::default();
        Ok(self.worker.ready().await.map(drop)?)
    }

    /// Of about this many tokens, and unlike any other from its start.
    fn message(&mut self, role: Role, tokens: usize) -> Message {
        self.next_seed += 1;
        let words = (tokens as f64 / self.tokens_per_word) as usize;
        Message::new(role, format!("{}. {}", self.next_seed, text::prose(words, self.next_seed)))
    }

    /// Adds a message of `tokens`, and the reply. Returns the conversation's length.
    async fn take_turn(
        &mut self,
        kind: Kind,
        history: &mut Vec<Message>,
        tokens: usize,
    ) -> Result<usize> {
        history.push(self.message(Role::User, tokens));
        let (mut sequence, reply, usage) = self.ask(history).await?;
        history.push(reply);
        let prompt = &sequence[..usage.prompt_tokens - 1];
        let known = self.known.iter().map(|known| common_prefix(known, prompt)).max().unwrap_or(0);
        // The last token of a reply is never computed.
        sequence.pop();
        self.known.retain(|known| !sequence.starts_with(known));
        self.known.push(sequence);

        let after = self.settled_ledger().await?;
        let stats = &usage.stats;
        let before = std::mem::replace(&mut self.ledger, after.clone());
        let in_a_step =
            Some(after.longest_pause_ms).filter(|&pause| pause > before.longest_pause_ms);
        self.costs[kind as usize].add(&Cost {
            requests: 1,
            computed_tokens: stats.prefill_tokens + usage.completion_tokens - 1,
            recomputed_tokens: (known + stats.prefill_tokens).saturating_sub(usage.prompt_tokens),
            restored_bytes: stats.cache_restore_bytes,
            written_bytes: after.written_bytes - before.written_bytes,
            device_copies: after.device_copies - before.device_copies,
            device_copy_bytes: after.device_copy_bytes - before.device_copy_bytes,
            longest_pause_ms: stats.queue_ms.max(in_a_step.unwrap_or(0.0)),
        });
        Ok(usage.prompt_tokens + usage.completion_tokens)
    }

    /// Returns the tokens of the prompt and the reply too.
    async fn ask(&self, history: &[Message]) -> Result<(Vec<PromptCell>, Message, Usage)> {
        let chat = PromptInput::Chat(Chat { messages: history.to_vec(), ..Chat::default() });
        let logit_bias = vec![(self.letter, 100.0)];
        let request =
            Request { max_tokens: Some(REPLY_TOKENS), logit_bias, ..Request::new([chat]) };
        let (mut accepted, mut events) = self.worker.generate(rand::random(), request).await?;
        let mut tokens = accepted.prompts.remove(0);
        let mut reply = Message::new(Role::Assistant, "");
        loop {
            match events.next().await? {
                Event::Delta(delta) => {
                    tokens.push(delta.token.into());
                    reply.content.extend(delta.pieces.iter().filter_map(|piece| match piece {
                        Piece::Text(text) => Some(text.as_str()),
                        _ => None,
                    }));
                }
                Event::Finished { usage, .. } => return Ok((tokens, reply, *usage)),
                Event::Scored { .. } | Event::Progress { .. } => {}
            }
        }
    }

    /// The agent's tools take as long as the worker needs to finish saving and growing.
    async fn settled_ledger(&self) -> Result<Ledger> {
        let mut earlier = None;
        loop {
            let ledger = self.worker.ledger().await.context("the model's worker has gone")?;
            let work = Some((ledger.written_bytes, ledger.device_copies));
            if ledger.write_queue_bytes == 0 && !ledger.is_growing && work == earlier {
                return Ok(ledger);
            }
            earlier = work;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

impl Cost {
    fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.computed_tokens += other.computed_tokens;
        self.recomputed_tokens += other.recomputed_tokens;
        self.restored_bytes += other.restored_bytes;
        self.written_bytes += other.written_bytes;
        self.device_copies += other.device_copies;
        self.device_copy_bytes += other.device_copy_bytes;
        self.longest_pause_ms = self.longest_pause_ms.max(other.longest_pause_ms);
    }
}

fn table(costs: &[Cost], row_bytes: u64) -> Table {
    let mut total = Cost::default();
    costs.iter().for_each(|cost| total.add(cost));
    let row = |(kind, cost): (&str, &Cost)| {
        vec![
            Cell::text(kind),
            Cell::count(cost.requests),
            Cell::count(cost.computed_tokens),
            Cell::count(cost.recomputed_tokens),
            Cell::Bytes(cost.computed_tokens as u64 * row_bytes),
            Cell::Bytes(cost.written_bytes),
            Cell::Bytes(cost.restored_bytes),
            Cell::Count(cost.device_copies),
            Cell::Bytes(cost.device_copy_bytes),
            Cell::Decimal(cost.longest_pause_ms),
        ]
    };
    Table {
        columns: vec![
            "kind",
            "requests",
            "computed_tokens",
            "recomputed_tokens",
            "computed_bytes",
            "written_bytes",
            "restored_bytes",
            "device_copies",
            "device_copy_bytes",
            "longest_pause_ms",
        ],
        rows: KINDS.into_iter().zip(costs).chain([("all", &total)]).map(row).collect(),
    }
}
