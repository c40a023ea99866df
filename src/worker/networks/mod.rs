//! Encoder-decoders: Whisper and T5, as one transformer on ggml.
//!
//! The encoder reads a *source* once. Each of the decoder's layers keeps keys and values of it, in
//! the source's own slot, so sequences come and go as they like and a step can check a draft.
//! llama.cpp has one source for a whole context and projects it again at every token, and
//! whisper.cpp's interface gives the logits of a step's last token only.

mod layers;
mod network;
mod positions;
mod sizes;
mod weights;

pub use self::network::{Capacity, Network, Part, Source};
pub use self::sizes::{Family, Sizes};
