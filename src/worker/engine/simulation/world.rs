//! A worker with all that surrounds it. The threads of a real one are turns that are taken here.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::TempDir;

use super::checks::{Tally, assert_adds_up};
use super::requests::{FakeGenerator, FakeRequest};
use crate::shared::cache::fake::{Faulty, InRam, Storage};
use crate::shared::cache::{Fetch, Fetched, PromptCache, Store, StoreWriter};
use crate::shared::llama::{Layout, Shape};
use crate::shared::protocol::{
    Error, Event, MissReason, Prompt, PromptCell, RequestId, Token, TokenLogprobs, Usage,
};
use crate::worker::engine::driver::Events;
use crate::worker::engine::{Engine, Limits, Pace};
use crate::worker::kv::fake::{FakeContext, FakeModel, next_hash};
use crate::worker::kv::{Disk, KvManager};
use crate::worker::speculate::{Copier, Drafter, Speculator};

/// One seed in this many has the real store, which is far slower than one in RAM.
const REAL_STORE_EVERY: u64 = 200;

/// A fetch that has been started, and that looks its prompt up at its first turn.
struct Reader {
    news: Box<dyn Iterator<Item = Fetched>>,
    engine: Sender<Fetched>,
}

#[derive(Clone)]
pub struct Setup {
    pub model: FakeModel,
    pub min_shape: Shape,
    pub max_shape: Shape,
    pub draft_length: Option<usize>,
    pub queue_bytes: usize,
    pub storage: Option<Arc<Faulty>>,
}

/// What dies with the process.
struct Worker {
    engine: Engine<FakeContext, FakeGenerator>,
    writer: Option<StoreWriter>,
    readers: Rc<RefCell<Vec<Reader>>>,
}

/// A request that the engine has, with what each unfinished choice is still to report, last first.
struct Open {
    request: FakeRequest,
    due: BTreeMap<usize, Vec<(Token, f32)>>,
    /// Memory was short or the device failed while it was there, so an error is no fault.
    may_fail: bool,
}

pub struct World {
    random: ChaCha8Rng,
    setup: Setup,
    worker: Worker,
    open: BTreeMap<RequestId, Open>,
    /// Prompts with their replies, for later ones to build on.
    earlier: Vec<Prompt>,
    next_id: RequestId,
    is_stormy: bool,
    pub finished: BTreeMap<RequestId, Usage>,
    pub tally: Tally,
    _folder: Option<TempDir>,
}

impl Worker {
    fn start(setup: &Setup) -> Self {
        let readers: Rc<RefCell<Vec<Reader>>> = Rc::default();
        let started = Rc::clone(&readers);
        let fetcher = Box::new(move |fetch: Fetch| {
            let (engine, receiver) = mpsc::channel();
            let news = Box::new([fetch].into_iter().flat_map(Fetch::run_here));
            started.borrow_mut().push(Reader { news, engine });
            receiver
        });
        let cache = setup
            .storage
            .clone()
            .map(|storage| Arc::new(PromptCache::over(storage, u64::MAX, setup.queue_bytes)));
        let context = FakeContext::new(setup.model.clone(), setup.min_shape);
        let devices = Box::new(Rc::clone(&setup.model.faults));
        let disk = cache.clone().map(|cache| Disk { cache, fetcher });
        let kv = KvManager::new(context, setup.max_shape, devices, disk);
        let copier = setup.draft_length.map(|_| Box::new(Copier::new(true)) as Box<dyn Drafter<_>>);
        let speculator = Speculator::new(copier.into_iter().collect(), setup.draft_length);
        let limits = Limits {
            parallel: setup.max_shape.sequences,
            prefill_beside_decode: 48,
            spare_logit_rows: 64,
        };
        Self {
            engine: Engine::new(kv, speculator, limits, drop),
            writer: cache.map(StoreWriter::new),
            readers,
        }
    }
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut pick = |choices: &[usize]| *choices.choose(&mut random).unwrap();
        let windowed = Layout::Windowed(pick(&[8, 100, 300]));
        let layout = [Layout::Plain, windowed, Layout::Split, Layout::Recurrent, Layout::Opaque]
            [pick(&[0, 0, 1, 1, 2, 2, 3, 4])];
        let window = if layout == Layout::Split { pick(&[0, 64]) } else { 0 };
        let max_shape =
            Shape { cells: pick(&[512, 768, 1024, 4096]), sequences: pick(&[1, 2, 3, 4, 8]) };
        let folder = seed.is_multiple_of(REAL_STORE_EVERY).then(|| TempDir::new().unwrap());
        let storage: Box<dyn Storage> = match &folder {
            Some(folder) => Box::new(Store::new(folder.path(), pick(&[150_000, 1 << 30]) as u64)),
            None => Box::new(InRam::new(pick(&[3, 12, 1000]))),
        };
        let setup = Setup {
            model: FakeModel {
                layout,
                batch_limit: pick(&[32, 128, 512]),
                window,
                faults: Rc::default(),
            },
            min_shape: Shape { cells: 256, sequences: pick(&[1, max_shape.sequences]) },
            max_shape,
            draft_length: Some(pick(&[0, 2, 7])).filter(|&length| length > 0),
            queue_bytes: pick(&[3000, 1 << 20]),
            storage: (pick(&[0, 1, 1, 1, 1]) == 1).then(|| Arc::new(Faulty::new(storage))),
        };
        setup.model.faults.is_asynchronous.set(pick(&[0, 1, 1]) == 1);
        Self { random, _folder: folder, ..Self::with(setup) }
    }

    pub fn with(setup: Setup) -> Self {
        Self {
            random: ChaCha8Rng::seed_from_u64(0),
            worker: Worker::start(&setup),
            setup,
            open: BTreeMap::new(),
            earlier: Vec::new(),
            next_id: 0,
            is_stormy: false,
            finished: BTreeMap::new(),
            tally: Tally::default(),
            _folder: None,
        }
    }

    /// Requests come and go, things break, and the disk keeps up or does not.
    pub fn run_stormy_spell(&mut self) {
        let mut pick = |choices: &[u32]| *choices.choose(&mut self.random).unwrap();
        let arrivals = pick(&[3, 8, 30]);
        let faults = pick(&[0, 3, 20]);
        let reads = pick(&[10, 60, 100]);
        let writes = pick(&[0, 20, 100]);
        self.is_stormy = true;
        for _ in 0..100 {
            if self.next_id < 10 && self.random.random_ratio(arrivals, 100) {
                let request = FakeRequest::random(
                    self.next_id,
                    &self.earlier,
                    self.context_tokens(),
                    &mut self.random,
                );
                self.submit(request);
            }
            if self.random.random_ratio(faults, 100) {
                self.break_something();
            }
            self.step();
            while self.random.random_ratio(reads, 110) && !self.worker.readers.borrow().is_empty() {
                let at = self.random.random_range(0..self.worker.readers.borrow().len());
                self.read(at);
            }
            while self.random.random_ratio(writes, 110) && self.write() {}
        }
    }

    /// With the machine well again, every request must end. The engine gets a step only when a real
    /// worker would take one, so a lost wake-up is a failure. The disk may still take no writes.
    pub fn run_until_done(&mut self) {
        let faults = &self.setup.model.faults;
        self.is_stormy = false;
        faults.is_card_full.set(false);
        faults.is_ram_full.set(false);
        let writes = self.random.random_ratio(3, 4);
        let lengths =
            self.open.values().map(|open| open.due.len() * (open.request.prompt.len() + 300));
        let mut steps_left = 2 * lengths.sum::<usize>() + 5000;
        loop {
            let pace = self.step();
            let has_read = self.read_all_but(None);
            let has_written = writes && self.write();
            if pace == Pace::Idle && !has_read && !has_written {
                break;
            }
            steps_left = steps_left.checked_sub(1).expect("the requests never end");
        }
        assert!(self.open.is_empty(), "requests {:?} starve", self.open.keys());
    }

    pub fn submit(&mut self, request: FakeRequest) {
        let choices = 0..request.origin.request.replies;
        let context = self.context_tokens();
        choices
            .clone()
            .for_each(|choice| self.worker.engine.submit(request.sequence(choice, context)));
        let due = choices
            .map(|choice| (choice, request.alone(choice, context).into_iter().rev().collect()));
        let due: BTreeMap<_, Vec<_>> = due.collect();
        let mut whole = request.prompt.clone();
        if request.origin.request.prompt_logprobs.is_none() {
            whole.cells.extend(due[&0].iter().rev().map(|&(token, _)| PromptCell::from(token)));
        }
        self.earlier.extend([request.prompt.clone(), whole]);
        self.next_id += 1;
        self.open.insert(request.origin.id, Open { request, due, may_fail: false });
    }

    pub fn step(&mut self) -> Pace {
        let faults = &self.setup.model.faults;
        let is_unwell = faults.decodes.get() + faults.nans.get() > 0
            || faults.is_ram_full.get()
            || faults.allocations.get() > 1000;
        self.open.values_mut().for_each(|open| open.may_fail |= is_unwell);
        let is_faulty = faults.decodes.get() + faults.nans.get() > 0;
        let cancellations = self.tally.of("cancellations");
        let Ok((pace, events)) = self.both_halves() else {
            assert!(is_faulty, "the context was lost for no reason");
            // Whatever the step handed to the store gets there.
            while self.write() {}
            self.tally.count("faulted devices", 1);
            self.crash();
            return Pace::Busy;
        };
        self.tally.count("steps", 1);
        self.tally.count("retries", u64::from(pace == Pace::Retry));
        let has_failures = events.iter().any(|(_, event)| event.is_err());
        events.into_iter().for_each(|(id, event)| self.receive(id, event));
        // A request that has just been cancelled, and a failed one's other choices, leave at the next step.
        if !has_failures && cancellations == self.tally.of("cancellations") {
            let ledger = self.worker.engine.ledger();
            let unfinished = self.open.values().map(|open| open.due.len()).sum();
            assert_adds_up(&ledger, self.setup.model.layout, self.setup.max_shape, unfinished);
            self.tally.count("steps in RAM", u64::from(ledger.devices[0].kv_bytes > 0));
        }
        pace
    }

    /// While the device computes, the other threads get turns, and a client may leave.
    fn both_halves(&mut self) -> anyhow::Result<(Pace, Events)> {
        let faults = Rc::clone(&self.setup.model.faults);
        faults.quick_downloads.set(self.random.random_ratio(1, 4).into());
        let pace = self.worker.engine.launch()?;
        let mut events = self.worker.engine.take_events();
        let late = events.iter().filter(|(_, event)| matches!(event, Ok(Event::Delta(_))));
        self.tally.count("tokens written during a step", late.count());
        self.tally.count("steps beside downloads", faults.steps_beside_downloads.take());
        if self.is_stormy && self.random.random_ratio(1, 8) {
            self.write();
            self.read_all_but(None);
        }
        if self.is_stormy && self.random.random_ratio(1, 200) {
            self.cancel_one();
        }
        self.worker.engine.finish()?;
        events.extend(self.worker.engine.take_events());
        Ok((pace, events))
    }

    /// Gives a turn to every fetch but the one at `stuck`. Returns whether there were any.
    pub fn read_all_but(&mut self, stuck: Option<usize>) -> bool {
        let count = self.worker.readers.borrow().len();
        (0..count).rev().filter(|&at| Some(at) != stuck).map(|at| self.read(at)).count() > 0
    }

    pub fn write(&mut self) -> bool {
        self.worker.writer.as_mut().is_some_and(StoreWriter::write_next)
    }

    /// Its requests and its queue are lost, and another starts on the same storage.
    pub fn crash(&mut self) {
        self.setup.model.faults.allocations.set(0);
        self.worker = Worker::start(&self.setup);
        self.open.clear();
        self.tally.count("crashes", 1);
    }

    fn read(&mut self, at: usize) {
        let mut readers = self.worker.readers.borrow_mut();
        let Reader { news, engine } = &mut readers[at];
        if news.next().is_none_or(|next| engine.send(next).is_err()) {
            readers.remove(at);
        }
    }

    fn context_tokens(&self) -> usize {
        self.setup.max_shape.cells.min(1024)
    }

    fn break_something(&mut self) {
        let faults = Rc::clone(&self.setup.model.faults);
        let storage = self.setup.storage.clone();
        match (self.random.random_range(0..20), storage) {
            (0..3, _) => faults.allocations.set(self.random.random_range(1..12)),
            (3, _) => faults.decodes_for_memory.set(self.random.random_range(1..4)),
            (4, _) => faults.rejections.set(1),
            (5, _) => faults.is_card_full.set(!faults.is_card_full.get()),
            (6, _) if self.random.random_ratio(1, 3) => {
                faults.is_ram_full.set(!faults.is_ram_full.get())
            }
            (7, _) if self.random.random_ratio(1, 4) => faults.decodes.set(1),
            (7, _) if self.random.random_ratio(1, 3) => faults.nans.set(1),
            (7, _) => faults.yielding_neighbours.set(1),
            (8, _) if self.random.random_ratio(1, 30) => {
                faults.allocations.set(self.random.random_range(1500..12_000));
                self.tally.count("long refusals", 1);
            }
            (9, _) => self.crash(),
            (10, _) => _ = self.worker.engine.shrink(),
            (11..13, _) => self.cancel_one(),
            (13, Some(storage)) => storage.lookup_fails.store(true, Relaxed),
            (14, Some(storage)) => storage.read_fails.store(true, Relaxed),
            (15, Some(storage)) => storage.read_is_corrupt.store(true, Relaxed),
            (16, Some(storage)) => storage.read_is_foreign.store(true, Relaxed),
            (17.., Some(storage)) => storage.write_fails.store(true, Relaxed),
            _ => {}
        }
    }

    fn cancel_one(&mut self) {
        let ids: Vec<_> = self.open.keys().copied().collect();
        if let Some(open) = ids.choose(&mut self.random).and_then(|id| self.open.remove(id)) {
            open.request.origin.cancellation.set();
            self.tally.count("cancellations", 1);
        }
    }

    fn receive(&mut self, id: RequestId, event: Result<Event, Error>) {
        // Another choice of a request that has just failed may have had its turn in the same step.
        let Some(open) = self.open.get_mut(&id) else { return };
        let mut check = |choice, reported: &TokenLogprobs| {
            let expected = open.due.get_mut(&choice).and_then(Vec::pop);
            let actual = (reported.chosen.token, reported.chosen.logprob);
            assert_eq!(Some(actual), expected, "request {id} is not answered as it would be alone");
            self.tally.history =
                next_hash(self.tally.history ^ self.tally.of("steps"), None, actual.0.into());
        };
        match event {
            Ok(Event::Progress { .. }) => unreachable!("no request asks for it"),
            Ok(Event::Scored { choice, tokens }) => {
                tokens.iter().for_each(|token| check(choice, token))
            }
            Ok(Event::Delta(delta)) => check(delta.choice, &delta.logprobs.unwrap()),
            Ok(Event::Finished { choice, usage, .. }) => {
                assert_eq!(open.due.remove(&choice), Some(Vec::new()), "request {id} ends early");
                if open.due.is_empty() {
                    self.open.remove(&id);
                }
                self.count_reply(&usage);
                self.finished.insert(id, *usage);
            }
            Err(error) => {
                assert!(open.may_fail, "request {id} failed for no reason: {error}");
                self.open.remove(&id);
                self.tally.count("failures", 1);
            }
        }
    }

    fn count_reply(&mut self, usage: &Usage) {
        let stats = &usage.stats;
        let tally = &mut self.tally;
        tally.count("replies", 1);
        tally.count("reused from memory", u64::from(stats.cache_hit && !stats.cache_disk_hit));
        tally.count("reused from disk", u64::from(stats.cache_disk_hit));
        tally.count(
            "corrupt entries",
            u64::from(stats.cache_miss_reason == Some(MissReason::Corrupt)),
        );
        tally.count("preemptions", stats.times_preempted);
        tally.count("accepted drafts", usage.draft_tokens_accepted);
        tally.count("rejected drafts", usage.draft_tokens - usage.draft_tokens_accepted);
    }
}
