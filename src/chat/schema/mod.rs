//! JSON schemas, for their three readers: a template, llama.cpp's grammars for calls, and llguidance.

pub mod arguments;
pub mod bare_strings;
mod closed;
mod fitter;
mod held;
mod inline;
mod shown;
mod walk;

pub use self::closed::closed;
pub use self::fitter::Fitter;
pub use self::walk::with_parameters;
