//! Builds a reply's text from its tokens' bytes, releasing only what can no longer change.

#[derive(Default)]
pub struct ReplyText {
    stops: Vec<String>,
    /// The start of a character whose other bytes are still to come.
    partial: Vec<u8>,
    /// Text that may turn out to be the start of a stop string.
    held: String,
    /// The stop string that ended it.
    pub stopped_at: Option<String>,
    min_indent: usize,
    /// How far the newest line is indented, while it has nothing else. Never the first line.
    indent: Option<usize>,
    /// A line that was indented by too little ended it.
    is_outdented: bool,
    pub has_line_break: bool,
}

impl ReplyText {
    pub fn new(mut stops: Vec<String>, min_indent: usize) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops, min_indent, ..Self::default() }
    }

    /// At a stop string, or at a line that is indented by too little.
    pub fn has_ended(&self) -> bool {
        self.stopped_at.is_some() || self.is_outdented
    }

    /// Adds a token's bytes, and returns the text that is now final.
    pub fn push(&mut self, piece: &[u8]) -> String {
        let kept = piece.iter().take_while(|&&byte| self.keeps_indent(byte)).count();
        self.partial.extend_from_slice(&piece[..kept]);
        let whole = self.partial.len() - unfinished_tail(&self.partial);
        self.held += &String::from_utf8_lossy(&self.partial[..whole]);
        self.partial.drain(..whole);

        let found = self.stops.iter().filter_map(|stop| Some((self.held.find(stop)?, stop)));
        if let Some((start, stop)) = found.min() {
            self.stopped_at = Some(stop.clone());
            self.held.truncate(start);
            return self.finish();
        }
        let may_stop =
            |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let hold_from = self.held.char_indices().map(|(at, _)| at).find(may_stop);
        self.held.drain(..hold_from.unwrap_or(self.held.len())).collect()
    }

    fn keeps_indent(&mut self, byte: u8) -> bool {
        self.has_line_break |= byte == b'\n';
        match byte {
            b'\n' => self.indent = Some(0),
            b' ' | b'\t' => self.indent = self.indent.map(|indent| indent + 1),
            b'\r' => {}
            _ => {
                self.is_outdented |=
                    self.indent.take().is_some_and(|indent| indent < self.min_indent)
            }
        }
        !self.is_outdented
    }

    pub fn is_between_characters(&self) -> bool {
        self.partial.is_empty()
    }

    /// Releases the held text. Half a character is dropped, since it is not text.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// How many bytes at the end begin a character without completing it.
fn unfinished_tail(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let may_continue = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    if may_continue { tail.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn assemble<'a>(pieces: impl Iterator<Item = &'a [u8]>, stops: &[&str]) -> String {
        let mut reply = ReplyText::new(stops.iter().map(|&stop| stop.to_owned()).collect(), 0);
        let mut text = String::new();
        for piece in pieces {
            text += &reply.push(piece);
            if reply.stopped_at.is_some() {
                break;
            }
        }
        text + &reply.finish()
    }

    #[test]
    fn a_byte_that_starts_no_character_is_replaced() {
        assert_eq!(assemble([&b"a\xff"[..], b"\xf0\x9f", b"b"].into_iter(), &[]), "a��b");
    }

    proptest! {
        #![proptest_config(crate::shared::testing::seeded(512))]

        #[test]
        fn text_is_cut_at_the_stop_however_it_is_split(
            text in "[ab🦀é]{0,16}", stop in "[ab🦀]{1,3}", width in 1..6usize,
        ) {
            let expected = text.split(&stop).next().unwrap();
            prop_assert_eq!(assemble(text.as_bytes().chunks(width), &[&stop]), expected);
        }

        #[test]
        fn a_reply_cut_at_any_byte_is_whole_characters(text in "[a🦀é東]{0,8}", cut in 0..32usize) {
            let cut = cut.min(text.len());
            let expected = text.as_bytes()[..cut].utf8_chunks().next().map_or("", |chunk| chunk.valid());
            prop_assert_eq!(assemble(text.as_bytes()[..cut].chunks(1), &[]), expected);
        }
    }
}
