//! What the server and a worker say to each other. Each message is a line of JSON.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{
    Claim, Error, Ledger, ModelInfo, Partition, PromptCell, PromptInput, Request, RequestId, Token,
    Transcribe,
};

/// Its line begins with the request's id and a space.
#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    Generate(Box<Request>),
    Embed(Embed),
    Transcribe(Transcribe),
    Tokenize(Box<Tokenize>),
    Detokenize(Detokenize),
    Spell(Spell),
    ReadLedger(ReadLedger),
    GiveBack(GiveBack),
    /// Answers `Report::WantsRoom`: whether another model has given anything up.
    RoomWasMade(bool),
    /// What the other models hold now.
    Neighbours(Vec<Claim>),
    /// Stops the request that has this command's id. Nothing answers it.
    Cancel,
}

/// A command, with the type of its reply.
pub trait Call {
    type Reply: Serialize + DeserializeOwned;

    fn into_command(self) -> Command;
}

/// The request is valid. `Event`s follow.
#[derive(Debug, Serialize, Deserialize)]
pub struct Accepted {
    #[serde(with = "super::packed")]
    pub prompts: Vec<Vec<PromptCell>>,
}

/// It has a reply for each text, in order.
#[derive(Debug, Serialize, Deserialize)]
pub struct Embed {
    pub texts: Vec<PromptInput>,
    /// With one, each text's vector is a single number: how well it answers this.
    pub query: Option<String>,
    /// A text that is too long is cut, and an empty one stands for the end of a text. Otherwise both are refused.
    pub truncates: bool,
    /// A document is cut to so many tokens, whether it would fit or not.
    pub max_document_tokens: Option<usize>,
    /// The request's field that holds the texts.
    pub field: String,
    pub partition: Partition,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Embedding {
    pub vector: Vec<f32>,
    pub tokens: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Tokenize(pub PromptInput, pub Partition);

#[derive(Debug, Serialize, Deserialize)]
pub struct Detokenize(pub Vec<Token>);

/// Asks for the bytes of each token.
#[derive(Debug, Serialize, Deserialize)]
pub struct Spell(pub Vec<Token>);

#[derive(Debug, Serialize, Deserialize)]
pub struct ReadLedger;

/// Another model wants what memory this one can spare. The reply says whether there was any.
#[derive(Debug, Serialize, Deserialize)]
pub struct GiveBack;

macro_rules! calls {
    ($($call:ty => $variant:ident -> $reply:ty),* $(,)?) => {$(
        impl Call for $call {
            type Reply = $reply;

            fn into_command(self) -> Command {
                Command::$variant(self.into())
            }
        }
    )*};
}

calls! {
    Request => Generate -> Accepted,
    Embed => Embed -> Embedding,
    Transcribe => Transcribe -> (),
    Tokenize => Tokenize -> Vec<PromptCell>,
    Detokenize => Detokenize -> String,
    Spell => Spell -> Vec<Vec<u8>>,
    ReadLedger => ReadLedger -> Ledger,
    GiveBack => GiveBack -> bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Ready(Box<ModelInfo>),
    /// An error ends the whole request. Only its sender knows the type of any other reply.
    Reply(RequestId, Result<Box<RawValue>, Error>),
    Heartbeat(Heartbeat),
    /// Why the worker is about to exit.
    Fatal(String),
    /// It is about to exit, and asks to be started again when other models have made room.
    NeedsRoom,
    /// Its KV cannot grow unless other models make room.
    WantsRoom,
    /// It is about to exit, since the file that it computes from has been written to.
    WeightsChanged,
}

/// Sent at a steady rate, so that the server can tell a busy worker from a hung one.
#[derive(Debug, Serialize, Deserialize)]
pub struct Heartbeat {
    /// For how many beats in a row one of its threads has had work, and got no further with it.
    pub beats_without_progress: u32,
    /// `None` while it loads.
    pub ledger: Option<Box<Ledger>>,
}

impl Heartbeat {
    /// How many beats `Settings::hang_timeout` has.
    pub const PER_TIMEOUT: u32 = 20;
}
