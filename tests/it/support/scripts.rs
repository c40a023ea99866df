//! Models that recite a script, whatever they are asked.

use super::models::HEAD;
use super::{Family, Tiny};

impl Tiny {
    pub fn reciting(text: &str) -> Self {
        Self::reciting_with(text, &[])
    }

    /// Each token leads to the next, so the text is cut into the shortest pieces that all differ.
    /// Markup that it holds once is one token; any other is spelled.
    pub fn reciting_with(text: &str, markup: &[&str]) -> Self {
        let once = markup.iter().filter(|token| text.matches(*token).count() == 1);
        let apart =
            once.fold(text.to_owned(), |text, token| text.replace(token, &format!("\0{token}\0")));
        let mut script = Vec::<Vec<u8>>::new();
        for run in apart.split('\0') {
            let mut piece = Vec::new();
            let begun = script.len();
            for byte in run.bytes() {
                piece.push(byte);
                if piece.len() > 1 && !script.contains(&piece) && !markup.contains(&run) {
                    script.push(std::mem::take(&mut piece));
                }
            }
            match script[begun..].last_mut() {
                Some(last) => last.extend(piece),
                None => script.extend((!piece.is_empty()).then_some(piece)),
            }
        }
        Self::with_pieces(script)
    }

    /// Each is a token, which leads to the next.
    pub fn with_pieces(script: Vec<Vec<u8>>) -> Self {
        Self { width: (script.len() + 1).next_multiple_of(HEAD), script, ..Self::thin() }
    }

    /// The same script in another family, whose head is then always right.
    pub fn in_family(self, family: Family) -> Self {
        Self { width: self.width, script: self.script, ..Self::of(family) }
    }
}

/// A token's embedding is how many pieces have been said, and the layers add nothing. A head adds
/// one to the hidden state that it is given, which is the second half of its input.
pub fn scripted_row(script: &[usize], name: &str, row: usize, width: usize) -> Vec<f32> {
    let place = script.iter().position(|&piece| piece == row);
    let said = match name {
        "token_embd.weight" => {
            Some(place.filter(|&place| place + 1 < script.len()).map_or(0, |place| place + 1))
        }
        "output.weight" => place,
        "nextn.post_projection.weight" => Some(row),
        _ if name.contains("nextn.") => row.checked_sub(1).map(|before| width / 2 + before),
        _ => None,
    };
    (0..width).map(|column| if Some(column) == said { 8.0 } else { 0.0 }).collect()
}
