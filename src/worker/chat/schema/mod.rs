//! JSON schemas, for their three readers: a template, the grammar of calls, and that of an answer.

mod closed;
mod inline;
mod merge;
mod pattern;
mod reduce;
mod shapes;
mod shown;
mod walk;

pub use self::closed::closed;
pub use self::pattern::with_exact_patterns;
pub use self::reduce::{Reducer, Unheld};
pub use self::shapes::{Array, Id, Limits, Object, Shape, Shapes};
pub use self::shown::shown;
pub use self::walk::with_parameters;
