//! Fills a step up with tokens that nobody wants: to keep a card's graph, or to make drafts even.

use super::drafter::{Bounds, DraftRequest};
use crate::shared::protocol::Token;

pub struct Draft {
    pub tokens: Vec<Token>,
    /// So many more are computed after them.
    pub padding: usize,
}

/// If the bounds do not allow that width, the drafts get only the padding that they need.
pub fn to_width(
    drafts: Vec<Vec<Token>>,
    width: usize,
    requests: &[DraftRequest],
    bounds: Bounds,
) -> Vec<Draft> {
    let count = drafts.len();
    let mut lengths: Vec<_> = drafts.iter().map(Vec::len).collect();
    let needed = bounds.width(&lengths);
    let has_room = width <= count + bounds.room;
    match bounds.even_up_to {
        Some(longest) => {
            let fits = has_room && width.is_multiple_of(count) && width / count <= 1 + longest;
            lengths.fill(if fits { width } else { needed } / count - 1);
        }
        None if has_room
            && width <= count + requests.iter().map(|it| it.max_length).sum::<usize>() =>
        {
            let mut left = width - needed;
            for (length, request) in lengths.iter_mut().zip(requests) {
                let more = left.min(request.max_length.saturating_sub(*length));
                *length += more;
                left -= more;
            }
        }
        None => {}
    }
    let pad =
        |(tokens, length): (Vec<Token>, usize)| Draft { padding: length - tokens.len(), tokens };
    drafts.into_iter().zip(lengths).map(pad).collect()
}
