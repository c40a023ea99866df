//! Reads the server's commands. What takes time goes to the intake threads, so that one long prompt
//! holds up neither the replies under way nor the next request.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};

use super::intake::Reception;
use super::machine::Machine;
use super::outbox::Outbox;
use super::pulse::Pulses;
use crate::shared::cache::PromptCache;
use crate::shared::protocol::{
    Call, Cancellation, Command, Detokenize, Error, ErrorKind, ReadLedger, Request, RequestId,
    Spell, Tokenize, Transcribe,
};
use crate::worker::speech::Transcriber;

const MAX_THREADS: usize = 4;
/// llama.cpp follows a schema's references by recursion. This is ample for the largest one allowed.
const STACK_BYTES: usize = 256 << 20;

type Task = Box<dyn FnOnce(&Reception, &Outbox) + Send>;

pub struct Commands {
    reception: Arc<Reception>,
    outbox: Outbox,
    machine: Machine,
    cache: Option<Arc<PromptCache>>,
    engine: Thread,
    under_way: HashMap<RequestId, Cancellation>,
    threads: IntakeThreads,
}

/// They are started as they are needed.
struct IntakeThreads {
    tasks: Sender<Task>,
    queue: Arc<Mutex<Receiver<Task>>>,
    unfinished: Arc<AtomicUsize>,
    count: usize,
    pulses: Pulses,
}

impl Commands {
    /// On the engine's thread, which it will wake.
    pub fn new(
        reception: Reception,
        outbox: Outbox,
        machine: Machine,
        pulses: Pulses,
        cache: Option<Arc<PromptCache>>,
    ) -> Self {
        let (tasks, queue) = mpsc::channel();
        let threads = IntakeThreads {
            tasks,
            queue: Arc::new(Mutex::new(queue)),
            unfinished: Arc::default(),
            count: 0,
            pulses,
        };
        let reception = Arc::new(reception);
        let engine = thread::current();
        Self { reception, outbox, machine, cache, engine, under_way: HashMap::new(), threads }
    }

    pub fn read(mut self, lines: impl Iterator<Item = String>) {
        for line in lines {
            let parts =
                line.split_once(' ').and_then(|(id, command)| Some((id.parse().ok()?, command)));
            // A server that stops may do so in the middle of a line.
            let Some((id, command)) = parts else { return };
            match serde_json::from_str(command) {
                Ok(command) => self.obey(id, command),
                Err(error) => self.outbox.fail(
                    id,
                    Error::new(ErrorKind::Invalid, format!("the request cannot be read: {error}")),
                ),
            }
        }
    }

    fn obey(&mut self, id: RequestId, command: Command) {
        match command {
            Command::Generate(request) => {
                let cancellation = self.track(id);
                self.hand_over(id, move |reception, outbox| {
                    let intake = reception.text()?;
                    let (accepted, sequences) = intake.sequences(id, *request, cancellation)?;
                    // The server must hear of it before it hears from the engine.
                    answer::<Request>(outbox, id, accepted);
                    Ok(_ = intake.generation_queue.send(sequences))
                });
            }
            Command::Embed(embed) => {
                let cancellation = self.track(id);
                self.hand_over(id, move |reception, _| {
                    let intake = reception.text()?;
                    Ok(_ = intake.embedding_queue.send(intake.embedding_job(
                        id,
                        &embed,
                        cancellation,
                    )?))
                });
            }
            Command::Transcribe(request) => {
                let cancellation = self.track(id);
                self.hand_over(id, move |reception, outbox| {
                    let Reception::Speech { whisper, transcriber } = reception else {
                        return Err(Error::cannot_transcribe());
                    };
                    let job = Transcriber::new(whisper, id, request, cancellation)?;
                    answer::<Transcribe>(outbox, id, ());
                    Ok(_ = transcriber.send(job))
                });
            }
            Command::Tokenize(tokenize) => {
                let Tokenize(input, partition) = *tokenize;
                let cancellation = self.track(id);
                self.hand_over(id, move |reception, outbox| {
                    let tokens = reception.text()?.tokenize(input, partition, &cancellation);
                    tokens.map(|tokens| answer::<Tokenize>(outbox, id, tokens))
                })
            }
            Command::Detokenize(Detokenize(tokens)) => {
                self.hand_over(id, move |reception, outbox| {
                    reception
                        .text()?
                        .detokenize(&tokens)
                        .map(|text| answer::<Detokenize>(outbox, id, text))
                })
            }
            Command::Spell(Spell(tokens)) => self.hand_over(id, move |reception, outbox| {
                let pieces = reception.text()?.tokenizer.spell(&tokens);
                pieces.map(|pieces| answer::<Spell>(outbox, id, pieces))
            }),
            Command::ReadLedger(_) => {
                let mut ledger = self.machine.ledgers.current().unwrap_or_default();
                if let Some(queue) = self.cache.as_ref().map(|cache| &cache.queue) {
                    ledger.write_queue_bytes = queue.bytes() as u64;
                    ledger.written_bytes = queue.total_bytes();
                }
                answer::<ReadLedger>(&self.outbox, id, ledger);
            }
            Command::GiveBack(_) => {
                self.machine.hear_wish(id);
                self.engine.unpark();
            }
            Command::RoomWasMade(was_made) => self.machine.hear_answer(was_made),
            Command::Neighbours(claims) => self.machine.hear_claims(claims),
            Command::Cancel => {
                self.under_way.remove(&id).inspect(|cancellation| _ = cancellation.set());
                self.engine.unpark();
            }
        }
    }

    fn track(&mut self, id: RequestId) -> Cancellation {
        self.under_way.retain(|_, cancellation| cancellation.is_shared());
        self.under_way.entry(id).or_default().clone()
    }

    /// The task's error is the command's reply.
    fn hand_over(
        &mut self,
        id: RequestId,
        task: impl FnOnce(&Reception, &Outbox) -> Result<(), Error> + Send + 'static,
    ) {
        let IntakeThreads { tasks, queue, unfinished, count, pulses } = &mut self.threads;
        let ahead = unfinished.fetch_add(1, Ordering::Relaxed);
        _ = tasks.send(Box::new(move |reception, outbox| {
            task(reception, outbox).unwrap_or_else(|error| outbox.fail(id, error))
        }));
        if ahead < *count || *count == MAX_THREADS {
            return;
        }
        let queue = Arc::clone(queue);
        let unfinished = Arc::clone(unfinished);
        let pulse = pulses.add();
        let reception = Arc::clone(&self.reception);
        let outbox = self.outbox.clone();
        let engine = self.engine.clone();
        let work = move || {
            let next = || queue.lock().expect("nothing panics while holding the queue").recv();
            while let Ok(task) = next() {
                let _working = pulse.work();
                task(&reception, &outbox);
                unfinished.fetch_sub(1, Ordering::Relaxed);
                engine.unpark();
            }
        };
        match thread::Builder::new().stack_size(STACK_BYTES).spawn(work) {
            Ok(_) => *count += 1,
            Err(error) => assert!(*count > 0, "cannot start a thread: {error}"),
        }
    }
}

fn answer<C: Call>(outbox: &Outbox, id: RequestId, reply: C::Reply) {
    outbox.reply(id, Ok(reply));
}
