//! The vocabulary that the layers share. It imports none of them.

mod cancellation;
mod chat;
mod command;
mod defaults;
mod error;
mod event;
mod label;
mod ledger;
mod logits;
mod names;
mod packed;
mod payload;
mod per_partition;
mod prompt;
mod prompt_cell;
mod request;
mod sampling;
mod settings;
mod speech;
mod units;
mod usage;

pub use cancellation::Cancellation;
pub use chat::{Chat, Image, Message, Role, Thinking, ToolCall, ToolChoice};
pub use command::{
    Accepted, Call, Command, Detokenize, Embed, Embedding, GiveBack, Heartbeat, ReadLedger, Report,
    Spell, Tokenize,
};
pub use defaults::Defaults;
pub use error::{Error, ErrorKind};
pub use event::{
    Delta, Event, FinishReason, Logprob, ModelInfo, Piece, PromptProgress, StreamEvent,
    TokenLogprobs,
};
pub use label::{Conversation, ConversationId, Label, Owner, Partition, opening_of};
pub use ledger::{DeviceUsage, ExpertCache, HOST, Ledger, Prefill, SequenceState, SequenceUsage};
pub use logits::{Candidate, Logits};
pub use names::did_you_mean;
pub use payload::{Payload, Source};
pub use per_partition::PerPartition;
pub use prompt::{Namespace, Prompt, common_prefix};
pub use prompt_cell::PromptCell;
pub use request::{Constraint, Infill, PromptInput, PromptPart, Request, Rules};
pub use sampling::Sampling;
pub use settings::{
    AdapterFile, CacheSettings, Claim, Compute, FlashAttention, GivenSizes, KvTier, KvType,
    Loading, Pooling, ProjectorFile, RopeScaling, Settings, Speculate, Speculation,
};
pub use speech::{Segment, Transcribe, Transcribed};
pub use units::{RequestId, Token, unix_time};
pub use usage::{Culprit, Divergence, MissReason, Phases, Stats, Usage, millis, per_second};
