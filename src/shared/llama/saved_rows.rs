//! Edits saved rows without their model. shim/state.cpp gives the format.

use super::shim::LW_HEAD_ROWS_MAGIC;

/// A row's position is followed by a count of owners, perhaps an extension, and an owner.
const ROW_HEADS: [usize; 3] = [12, 20, 24];

/// The same rows without the last `dropped`, and without a head's. `None` if they are in another format.
pub fn without_last_rows(saved: &[u8], dropped: usize) -> Option<Vec<u8>> {
    // A model that has no rows saves nothing for them.
    if saved.is_empty() {
        return Some(Vec::new());
    }
    ROW_HEADS
        .into_iter()
        .find_map(|head| Cutter { rest: saved, kept: Vec::new() }.rows(head, dropped))
}

struct Cutter<'a> {
    rest: &'a [u8],
    kept: Vec<u8>,
}

impl<'a> Cutter<'a> {
    fn rows(mut self, head_bytes: usize, dropped: usize) -> Option<Vec<u8>> {
        self.number().filter(|&streams| streams == 1)?;
        let count = u32::from_le_bytes(*self.take(4)?.first_chunk()?) as usize;
        let heads = self.rest.get(..count.checked_mul(head_bytes)?)?;
        let heads: Vec<_> = heads.chunks(head_bytes).collect();
        heads.iter().all(|head| head[4..8] == 1u32.to_le_bytes()).then_some(())?;
        let mut kept: Vec<_> = (0..count).collect();
        kept.sort_by_key(|&row| heads[row].first_chunk().map(|&at| i32::from_le_bytes(at)));
        kept.truncate(count.checked_sub(dropped)?);
        self.kept.extend((kept.len() as u32).to_le_bytes());
        self.pick(&kept, count, head_bytes)?;

        let is_transposed = self.number().filter(|&flag| flag <= 1)? == 1;
        let layers = self.number()?;
        let _rotations = [self.number()?, self.number()?];
        let mut planes = 0;
        while !self.rest.is_empty() && !self.rest.starts_with(&LW_HEAD_ROWS_MAGIC.to_le_bytes()) {
            let _kind = self.number()?;
            // Rows have one size of 64 bits, whose upper half is zero.
            let [cell_bytes, upper] = [self.number()?, self.number()?];
            let lanes = if is_transposed && planes >= layers { upper } else { 1 };
            (cell_bytes > 0).then_some(())?;
            (0..lanes).try_for_each(|_| self.pick(&kept, count, cell_bytes))?;
            planes += 1;
        }
        (planes >= layers).then_some(self.kept)
    }

    fn take(&mut self, bytes: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..bytes)
    }

    fn number(&mut self) -> Option<usize> {
        let bytes = *self.take(4)?.first_chunk()?;
        self.kept.extend(bytes);
        Some(u32::from_le_bytes(bytes) as usize)
    }

    /// Passes over `count` cells, and keeps those of these rows.
    fn pick(&mut self, rows: &[usize], count: usize, cell_bytes: usize) -> Option<()> {
        let cells = self.take(count.checked_mul(cell_bytes)?)?;
        rows.iter().for_each(|row| self.kept.extend(&cells[row * cell_bytes..][..cell_bytes]));
        Some(())
    }
}
