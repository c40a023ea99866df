//! Every kernel that this CPU can run, against attention as it is defined, in `f64`.

use super::super::testing::{Random, on_threads, value_of};
use super::groups::HIDDEN;
use super::{Attention, Encoding, Kernels, Rows};

const F16_NAN: u16 = 0x7e00;

/// Keys or values, by cell and head: as they are stored, and as what they mean.
#[derive(Clone)]
struct Cache {
    encoding: Encoding,
    width: usize,
    stored: Vec<u16>,
    meant: Vec<f64>,
}

impl Cache {
    fn new(rows: usize, width: usize, random: &mut Random) -> Self {
        let encoding = match width % 32 {
            0 => random.pick(&[Encoding::F16, Encoding::Q8_0, Encoding::Q4_0]),
            _ => Encoding::F16,
        };
        let mut stored = Vec::new();
        let mut meant = Vec::new();
        while meant.len() < rows * width {
            let (power, pairs) = match encoding {
                Encoding::F16 => (1, 0),
                Encoding::Q8_0 => (-6, 16),
                Encoding::Q4_0 => (-2, 8),
            };
            let scale = random.half(power);
            let pairs: Vec<_> = (0..pairs).map(|_| random.below(1 << 16) as u16).collect();
            let bytes = || pairs.iter().flat_map(|pair| pair.to_ne_bytes());
            let items: Vec<_> = match encoding {
                Encoding::F16 => vec![1],
                Encoding::Q8_0 => bytes().map(|byte| byte as i8).collect(),
                Encoding::Q4_0 => {
                    let nibbles =
                        bytes().map(|byte| byte & 15).chain(bytes().map(|byte| byte >> 4));
                    nibbles.map(|nibble| nibble as i8 - 8).collect()
                }
            };
            meant.extend(items.iter().map(|&item| f64::from(item) * value_of(scale)));
            stored.extend([scale].iter().chain(&pairs));
        }
        Self { encoding, width, stored, meant }
    }

    fn rows(&self, heads: usize) -> Rows {
        let head_stride = self.encoding.bytes(self.width);
        let data = self.stored.as_ptr().cast();
        Rows { data, width: self.width, stride: heads * head_stride, head_stride }
    }

    fn row(&self, at: usize) -> &[f64] {
        &self.meant[at * self.width..][..self.width]
    }
}

#[derive(Clone)]
struct Case {
    tokens: usize,
    cells: usize,
    heads: usize,
    kv_heads: usize,
    queries: Vec<f32>,
    keys: Cache,
    values: Cache,
    mask: Option<Vec<u16>>,
    sinks: Option<Vec<f32>>,
    soft_cap: Option<f32>,
}

impl Case {
    /// Without a mask.
    fn new(random: &mut Random) -> Self {
        let (max_tokens, max_cells, widths): (_, _, &[usize]) = match random.below(8) {
            0 => (2, 9000, &[16, 32]),
            1 => (3, 200, &[80, 96, 128, 256, 576]),
            2 | 3 => (140, 300, &[16, 32]),
            _ => (12, 700, &[16, 32, 48, 64]),
        };
        let tokens = 1 + random.below(max_tokens);
        let kv_heads = 1 + random.below(3);
        let cells = tokens + random.below(max_cells);
        let heads = kv_heads * random.pick(&[1, 2, 3, 4, 7]);
        let key_width = random.pick(widths);
        let value_width = random.pick(widths);
        // From even attention to scores that lie a hundred apart.
        let sharpness = random.pick(&[0.1, 2.0, 8.0, 40.0]);
        Self {
            queries: (0..tokens * heads * key_width).map(|_| random.float() * sharpness).collect(),
            keys: Cache::new(cells * kv_heads, key_width, random),
            values: Cache::new(cells * kv_heads, value_width, random),
            mask: None,
            sinks: (random.below(3) == 0)
                .then(|| (0..heads).map(|_| 8.0 * random.float()).collect()),
            soft_cap: random.pick(&[None, None, Some(3.0), Some(50.0)]),
            tokens,
            cells,
            heads,
            kv_heads,
        }
    }

    /// The tokens are the last cells. Sequences may share a prefix, and lie in runs of any length.
    fn with_sequences(self, count: usize, window: usize, random: &mut Random) -> Self {
        let prefix = random.below(self.cells);
        let run = random.pick(&[1, 5, 100]);
        let owners: Vec<_> = (0..=self.cells / run).map(|_| random.below(count)).collect();
        self.with_mask(|own, cell| {
            let is_ours = cell < prefix || owners[cell / run] == owners[own / run];
            if is_ours && cell <= own && own - cell < window { 0 } else { HIDDEN }
        })
    }

    fn with_mask(self, mut item: impl FnMut(usize, usize) -> u16) -> Self {
        let first = self.cells - self.tokens;
        let mask =
            (0..self.tokens * self.cells).map(|at| item(first + at / self.cells, at % self.cells));
        Self { mask: Some(mask.collect()), ..self }
    }

    fn scale(&self) -> f32 {
        (self.keys.width as f32).sqrt().recip()
    }

    fn defined(&self) -> Vec<f64> {
        let mut output = Vec::new();
        for (at, query) in self.queries.chunks(self.keys.width).enumerate() {
            let token = at / self.heads;
            let head = at % self.heads;
            let row = |cell| cell * self.kv_heads + head / (self.heads / self.kv_heads);
            let weight = |cell: usize| {
                let terms = query.iter().zip(self.keys.row(row(cell)));
                let score = terms.map(|(&query, key)| f64::from(query) * key).sum::<f64>();
                let score = score * f64::from(self.scale());
                let score =
                    self.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
                let mask = self.mask.as_ref().map_or(0, |mask| mask[token * self.cells + cell]);
                (score + value_of(mask)).exp()
            };
            let mut total = self.sinks.as_ref().map_or(0.0, |sinks| f64::from(sinks[head]).exp());
            let mut sums = vec![0.0; self.values.width];
            for cell in 0..self.cells {
                let weight = weight(cell);
                total += weight;
                sums.iter_mut()
                    .zip(self.values.row(row(cell)))
                    .for_each(|(sum, value)| *sum += weight * value);
            }
            output.extend(sums.iter().map(|sum| if total == 0.0 { 0.0 } else { sum / total }));
        }
        output
    }

    fn attention(&self, output: *mut f32) -> Attention {
        let width = self.keys.width;
        let data = self.queries.as_ptr().cast();
        let mask = |mask: &Vec<u16>| Rows {
            data: mask.as_ptr().cast(),
            width: self.cells,
            stride: 2 * self.cells,
            head_stride: 0,
        };
        Attention {
            tokens: self.tokens,
            cells: self.cells,
            heads: self.heads,
            kv_heads: self.kv_heads,
            queries: Rows { data, width, stride: 4 * width * self.heads, head_stride: 4 * width },
            keys: self.keys.rows(self.kv_heads),
            values: self.values.rows(self.kv_heads),
            key_encoding: self.keys.encoding,
            value_encoding: self.values.encoding,
            mask: self.mask.as_ref().map(mask),
            sinks: self.sinks.as_ref().map(|sinks| sinks.as_ptr()),
            scale: self.scale(),
            soft_cap: self.soft_cap,
            output,
        }
    }

    fn computed(&self, kernels: &Kernels, threads: usize) -> Vec<f32> {
        let floats = self.tokens * self.heads * self.values.width;
        let shared_bytes = self.attention(std::ptr::null_mut()).shared_bytes();
        // SAFETY: the case and the buffers have the sizes of the shape.
        on_threads(threads, floats, shared_bytes, |team, output, shared| unsafe {
            self.attention(output).compute(kernels, team, shared)
        })
    }

    /// Its last `count` tokens alone, with cells of NaN that they cannot see among their own.
    fn resumed(&self, count: usize, random: &mut Random) -> Self {
        let mut cells = Vec::new();
        for cell in 0..self.cells {
            let gap = if random.below(20) == 0 { random.below(90) } else { 0 };
            cells.extend(std::iter::repeat_n(None, gap).chain([Some(cell)]));
        }
        let spread = |items: &[u16], filler: u16| -> Vec<u16> {
            let size = items.len() / self.cells;
            let of = |cell: Option<usize>, at| cell.map_or(filler, |cell| items[cell * size + at]);
            cells.iter().flat_map(|&cell| (0..size).map(move |at| of(cell, at))).collect()
        };
        let moved =
            |cache: &Cache| Cache { stored: spread(&cache.stored, F16_NAN), ..cache.clone() };
        let skipped = self.tokens - count;
        let mask = self.mask.iter().flat_map(|mask| mask.chunks(self.cells).skip(skipped));
        Self {
            tokens: count,
            cells: cells.len(),
            queries: self.queries[skipped * self.heads * self.keys.width..].to_vec(),
            keys: moved(&self.keys),
            values: moved(&self.values),
            mask: Some(mask.flat_map(|mask| spread(mask, HIDDEN)).collect()),
            ..self.clone()
        }
    }
}

#[test]
fn every_kernel_is_within_a_ten_thousandth_of_the_definition() {
    let mut worst = 0f64;
    for seed in 0..300 {
        let random = &mut Random(seed);
        let case = Case::new(random);
        let case = match random.below(6) {
            0 => case,
            1 => case.with_sequences(1, usize::MAX, random),
            2 => case.with_sequences(1, 1 + random.below(300), random),
            3 => case.with_sequences(4, random.pick(&[100, usize::MAX]), random),
            4 => case
                .with_mask(|own, _| if own % 3 == 0 || random.below(9) > 0 { HIDDEN } else { 0 }),
            _ => case.with_mask(|_, _| [0, HIDDEN, random.half(3)][random.below(3)]),
        };
        let defined = case.defined();
        for kernels in Kernels::available() {
            let computed = case.computed(&kernels, 1 + random.below(4));
            for (&computed, defined) in computed.iter().zip(&defined) {
                let error = (f64::from(computed) - defined).abs();
                assert!(
                    error < 1e-4,
                    "{}, seed {seed}: {computed}, not {defined}",
                    kernels.instructions.name()
                );
                worst = worst.max(error);
            }
        }
    }
    println!("the largest error is {worst:.1e}");
}

#[test]
fn a_token_gets_the_same_bits_in_any_batch_and_cells_and_on_any_threads() {
    for seed in 0..60 {
        let random = &mut Random(seed);
        let cold = Case::new(random).with_sequences(1, usize::MAX, random);
        let resumed = cold.resumed(1 + random.below(cold.tokens), random);
        for kernels in Kernels::available() {
            let cold = cold.computed(&kernels, 1);
            let resumed = resumed.computed(&kernels, 3);
            assert!(cold.ends_with(&resumed), "{}, seed {seed}", kernels.instructions.name());
        }
    }
}

/// The engine notices a broken model or device by its NaN.
#[test]
fn a_key_that_is_not_a_number_shows_in_the_output() {
    for seed in 0..20 {
        let mut case = Case::new(&mut Random(seed));
        case.keys.stored[0] = F16_NAN;
        for kernels in Kernels::available() {
            assert!(
                case.computed(&kernels, 2)[0].is_nan(),
                "{}, seed {seed}",
                kernels.instructions.name()
            );
        }
    }
}
