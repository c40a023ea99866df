//! The server's handle on a worker process. process.rs starts that, and another if it dies or hangs.
//!
//! llama.cpp aborts on a failed assertion or a GPU error. In a process of its own, that costs only
//! the requests in flight.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::link::{self, Connection, Delivery, Link, Status};
use super::process;
use crate::shared::protocol::{
    Accepted, Call, Command, Detokenize, Embed, Embedding, Error, ErrorKind, Event, GiveBack,
    Ledger, ModelInfo, Partition, PromptCell, PromptInput, ReadLedger, Request, RequestId,
    Settings, Spell, StreamEvent, Token, Tokenize, Transcribe, Transcribed,
};

/// A worker that takes longer over its ledger is shown as it was at its last heartbeat.
const LEDGER_PATIENCE: Duration = Duration::from_millis(500);

pub struct Worker {
    link: Arc<Link>,
}

/// The replies to one command. Dropping it stops work that is still under way.
pub struct ReplyStream<T> {
    id: RequestId,
    receiver: mpsc::Receiver<Delivery>,
    /// How many choices, or texts, have yet to end.
    unfinished: usize,
    connection: Connection,
    link: Arc<Link>,
    kind: PhantomData<fn() -> T>,
}

impl Worker {
    /// Returns at once; the model loads in the background.
    pub fn start(settings: Settings) -> Arc<Self> {
        let link = Arc::new(Link::new());
        tokio::spawn(process::supervise(Arc::clone(&link), settings));
        Arc::new(Self { link })
    }

    pub fn status(&self) -> Status {
        self.link.status.borrow().clone()
    }

    pub fn restarts(&self) -> u64 {
        self.link.restarts.load(Ordering::Relaxed)
    }

    pub fn is_unresponsive(&self) -> bool {
        self.link.is_unresponsive.load(Ordering::Relaxed)
    }

    /// Waits while the model loads.
    pub async fn ready(&self) -> Result<Arc<ModelInfo>, Error> {
        self.connection().await.map(|(info, _)| info)
    }

    /// Returns once the worker has found the request valid.
    pub async fn generate(
        &self,
        id: RequestId,
        request: Request,
    ) -> Result<(Accepted, ReplyStream<Event>), Error> {
        let choices = request.choices();
        self.call(id, request, choices).await
    }

    pub async fn embed(&self, embed: Embed) -> Result<Vec<Embedding>, Error> {
        let others = embed.texts.len() - 1;
        let (first, mut replies) = self.call::<_, Embedding>(rand::random(), embed, others).await?;
        let mut embeddings = vec![first];
        while !replies.is_complete() {
            embeddings.push(replies.receive().await?.ok_or_else(weights_changed)?);
            replies.unfinished -= 1;
        }
        Ok(embeddings)
    }

    /// Returns once the worker has opened the file.
    pub async fn transcribe(
        &self,
        id: RequestId,
        request: Transcribe,
    ) -> Result<ReplyStream<Transcribed>, Error> {
        self.call(id, request, 1).await.map(|((), replies)| replies)
    }

    pub async fn tokenize(&self, text: String, add_special: bool) -> Result<Vec<Token>, Error> {
        let input = PromptInput::Text { text, add_special };
        Ok(PromptCell::text_of(&self.tokenize_in(Partition::default(), input).await?))
    }

    pub async fn tokenize_in(
        &self,
        partition: Partition,
        input: PromptInput,
    ) -> Result<Vec<PromptCell>, Error> {
        self.ask(Tokenize(input, partition)).await
    }

    pub async fn detokenize(&self, tokens: Vec<Token>) -> Result<String, Error> {
        self.ask(Detokenize(tokens)).await
    }

    pub async fn spell(&self, tokens: Vec<Token>) -> Result<Vec<Vec<u8>>, Error> {
        self.ask(Spell(tokens)).await
    }

    /// `None` unless the model is loaded.
    pub async fn ledger(&self) -> Option<Ledger> {
        matches!(self.status(), Status::Ready(..)).then_some(())?;
        match tokio::time::timeout(LEDGER_PATIENCE, self.ask(ReadLedger)).await {
            Ok(answer) => answer.ok(),
            Err(_) => self.link.ledger.borrow().clone(),
        }
    }

    /// Has it give back what memory it can spare. Returns whether there was any.
    pub async fn give_back(&self) -> bool {
        matches!(self.status(), Status::Ready(..)) && self.ask(GiveBack).await == Ok(true)
    }

    /// Waits until its KV needs other models' memory. Returns false if it has stopped instead.
    pub async fn wait_for_want_of_room(&self) -> bool {
        tokio::select! {
            () = self.link.wants_room.notified() => true,
            () = self.stopped() => false,
        }
    }

    /// For a command that has no reply, and that a worker which is not ready can do without.
    pub fn tell(&self, command: &Command) {
        if let Status::Ready(_, connection) = self.status() {
            connection.send(0, link::encode(command));
        }
    }

    /// Fails what is running, and waits until the worker has saved its sequences and left.
    pub async fn stop(&self) {
        self.link.stop.notify_one();
        self.stopped().await;
    }

    async fn stopped(&self) {
        _ = self.link.status.subscribe().wait_for(|status| matches!(status, Status::Stopped)).await;
    }

    async fn ask<C: Call>(&self, call: C) -> Result<C::Reply, Error> {
        self.call::<C, ()>(rand::random(), call, 0).await.map(|(reply, _)| reply)
    }

    /// Returns the first reply, and those that end `unfinished` more things.
    async fn call<C: Call, T>(
        &self,
        id: RequestId,
        call: C,
        unfinished: usize,
    ) -> Result<(C::Reply, ReplyStream<T>), Error> {
        let command = link::encode(&call.into_command());
        loop {
            let (_, connection) = self.connection().await?;
            let link = Arc::clone(&self.link);
            let receiver = link.open_channel(id);
            // A process that has just been replaced would leave this channel open for ever.
            if !matches!(self.status(), Status::Ready(_, current) if current.0.same_channel(&connection.0))
            {
                link.close_channel(id);
                continue;
            }
            connection.send(id, Arc::clone(&command));
            let mut replies = ReplyStream {
                id,
                receiver,
                unfinished: unfinished + 1,
                connection,
                link,
                kind: PhantomData,
            };
            if let Some(first) = replies.receive().await? {
                replies.unfinished -= 1;
                return Ok((first, replies));
            }
        }
    }

    async fn connection(&self) -> Result<(Arc<ModelInfo>, Connection), Error> {
        let mut statuses = self.link.status.subscribe();
        match statuses.wait_for(|status| !matches!(status, Status::Loading)).await.as_deref() {
            Ok(Status::Ready(info, connection)) => Ok((Arc::clone(info), connection.clone())),
            Ok(Status::Failed(reason)) => Err(Error::new(ErrorKind::Unavailable, reason)),
            _ => Err(Error::shutting_down()),
        }
    }
}

impl<T> ReplyStream<T> {
    /// Whether nothing more will come.
    pub fn is_complete(&self) -> bool {
        self.unfinished == 0
    }

    /// `None` if the worker has left to reload.
    async fn receive<R: DeserializeOwned>(&mut self) -> Result<Option<R>, Error> {
        match self.receiver.recv().await.ok_or_else(Error::shutting_down)? {
            Delivery::Failure(error) => Err(error),
            Delivery::Reloading => Ok(None),
            Delivery::Reply(reply) => {
                serde_json::from_str(reply.get()).map(Some).map_err(|error| {
                    Error::new(
                        ErrorKind::Internal,
                        format!("the worker's reply cannot be read: {error}"),
                    )
                })
            }
        }
    }
}

impl<T: StreamEvent> ReplyStream<T> {
    pub async fn next(&mut self) -> Result<T, Error> {
        let event: T = self.receive().await?.ok_or_else(weights_changed)?;
        self.unfinished -= usize::from(event.final_usage().is_some());
        Ok(event)
    }
}

impl<T> Drop for ReplyStream<T> {
    fn drop(&mut self) {
        self.link.close_channel(self.id);
        if !self.is_complete() {
            self.connection.cancel(self.id);
        }
    }
}

fn weights_changed() -> Error {
    Error::new(ErrorKind::Unavailable, "the model's file has changed, and is being loaded again")
}
