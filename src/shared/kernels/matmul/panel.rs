//! The inner loops: some rows, for some inputs.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::formats::{Blocks, Factors, Format, Sink};
use super::integers::Integers;
use super::sums::{Rounded, Sums, UNIT, as_factor, as_scale};

/// With fewer registers of rows, loading the inputs would take longer than multiplying them.
pub const DEPTH: usize = 2;
/// Of one panel.
pub const MOST_USES: usize = 256;
/// So many weights of each row are turned at once with eight lanes, which fills half of the
/// first-level cache.
const WIDEST_RUN: usize = 1024;
const CACHE_LINE: usize = 64;

/// One input's product with one matrix.
#[derive(Clone, Copy)]
pub struct Use {
    pub expert: usize,
    pub input: usize,
    pub output: usize,
}

pub struct Panel<'a> {
    pub weights: *const u8,
    /// Those of the panel that follows, to prefetch.
    pub next_weights: *const u8,
    /// A multiple of `DEPTH` registers.
    pub rows: usize,
    pub width: usize,
    /// Of all inputs.
    pub rounded: *const Rounded,
    pub uses: &'a [Use],
    /// The first output's place for the panel's first row.
    pub output: *mut f32,
    pub output_stride: usize,
}

/// Takes `TOKENS` inputs at a time, which is as many as the registers hold.
///
/// # Safety
/// The CPU has `V`, and VNNI if that is asked for. The panel's pointers are good for its shape.
#[inline(always)]
pub unsafe fn multiply<V: Integers, F: Format, const VNNI: bool, const TOKENS: usize>(
    panel: &Panel,
) {
    if let [only] = panel.uses {
        return multiply_one::<V, F, VNNI>(panel, only);
    }
    let mut prefetcher = Prefetcher::new::<V, F>(panel);
    for row in (0..panel.rows).step_by(DEPTH * V::LANES) {
        multiply_many::<V, F, VNNI, TOKENS>(panel, row, &mut prefetcher);
    }
}

/// A single input uses each weight once, so the weights never leave the registers.
#[inline(always)]
unsafe fn multiply_one<V: Integers, F: Format, const VNNI: bool>(panel: &Panel, only: &Use) {
    let mut prefetcher = Prefetcher::new::<V, F>(panel);
    for row in (0..panel.rows).step_by(V::LANES) {
        let mut result = [[V::splat(0.0)]];
        for block in 0..panel.width / F::WEIGHTS {
            let sums = Sums::new([panel.input::<F>(only, block)]);
            let mut sink =
                Multiplier::<V, F, VNNI> { sums, prefetcher: &mut prefetcher, format: PhantomData };
            let factors = F::unpack(panel.blocks::<F>(row, block), &mut sink);
            sink.sums.finish::<F>(&[factors], &mut result);
        }
        result[0][0].store(panel.output(only).add(row));
    }
}

#[inline(always)]
unsafe fn multiply_many<V: Integers, F: Format, const VNNI: bool, const TOKENS: usize>(
    panel: &Panel,
    row: usize,
    prefetcher: &mut Prefetcher,
) {
    let mut turned = MaybeUninit::<Turned<V>>::uninit();
    // The outputs lie a power of two apart, so the caches could not hold them.
    let mut results = [const { MaybeUninit::<[V; DEPTH]>::uninit() }; MOST_USES];
    let results = &mut results[..panel.uses.len()];
    results.fill(MaybeUninit::new([V::splat(0.0); DEPTH]));
    let results = results.as_mut_ptr().cast::<[V; DEPTH]>();

    let all_blocks = panel.width / F::WEIGHTS;
    let run_blocks = WIDEST_RUN * 8 / V::LANES / F::WEIGHTS;
    for first in (0..all_blocks).step_by(run_blocks) {
        let run = Run {
            panel,
            turned: turned.as_mut_ptr(),
            row,
            first,
            blocks: run_blocks.min(all_blocks - first),
        };
        // Turning is too quick to hide the next panel's fetch, so full patches take it over, each
        // for one register of rows.
        let fetching_patches = ((panel.uses.len() - 1) / TOKENS).min(DEPTH);
        run.turn::<F, VNNI>(prefetcher, DEPTH - fetching_patches);
        let mut done = 0;
        while done < panel.uses.len() {
            let fetching = (done < fetching_patches * TOKENS).then_some(&mut *prefetcher);
            done += match panel.uses.len() - done {
                left if left >= TOKENS => run.patch::<F, VNNI, TOKENS>(done, results, fetching),
                4.. => run.patch::<F, VNNI, 4>(done, results, None),
                2.. => run.patch::<F, VNNI, 2>(done, results, None),
                _ => run.patch::<F, VNNI, 1>(done, results, None),
            };
        }
    }
    for (at, one) in panel.uses.iter().enumerate() {
        for depth in 0..DEPTH {
            (*results.add(at))[depth].store(panel.output(one).add(row + depth * V::LANES));
        }
    }
}

/// Fetches the next panel at the pace at which this one is read. It does so from several places at
/// once, which memory serves faster than one.
struct Prefetcher {
    next: *const u8,
    apart: usize,
}

impl Prefetcher {
    #[inline(always)]
    fn new<V: Integers, F: Format>(panel: &Panel) -> Self {
        let groups = panel.rows / V::LANES * panel.width / 4 / F::GROUP;
        Self { next: panel.next_weights, apart: groups * Self::pace::<V, F>().1 }
    }

    /// For each group. A whole block's lines at once would be more than the CPU can have on the way.
    #[inline(always)]
    unsafe fn advance<V: Integers, F: Format>(&mut self) {
        let (places, bytes) = Self::pace::<V, F>();
        for place in 0..places {
            V::prefetch(self.next.wrapping_add(place * self.apart));
        }
        self.next = self.next.wrapping_add(bytes);
    }

    /// How many places a group has, and how far it takes each.
    #[inline(always)]
    const fn pace<V: Integers, F: Format>() -> (usize, usize) {
        let bytes = V::LANES * F::BYTES * 4 * F::GROUP / F::WEIGHTS;
        let places = bytes.div_ceil(CACHE_LINE);
        (places, bytes.div_ceil(places))
    }
}

/// # Safety
/// The CPU has `V`.
#[inline(always)]
pub unsafe fn prefetch_bytes<V: Integers>(start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(CACHE_LINE) {
        V::prefetch(start.wrapping_add(line * CACHE_LINE));
    }
}

impl Panel<'_> {
    #[inline(always)]
    unsafe fn blocks<F: Format>(&self, row: usize, block: usize) -> Blocks {
        let row_bytes = self.width / F::WEIGHTS * F::BYTES;
        Blocks { first: self.weights.add(row * row_bytes + block * F::BYTES), row_bytes }
    }

    #[inline(always)]
    unsafe fn input<F: Format>(&self, one: &Use, block: usize) -> *const Rounded {
        self.rounded.add(one.input * (self.width / UNIT) + block * (F::WEIGHTS / UNIT))
    }

    #[inline(always)]
    unsafe fn output(&self, one: &Use) -> *mut f32 {
        self.output.add(one.output * self.output_stride)
    }
}

/// Multiplies one block's groups as they come.
struct Multiplier<'a, V, F, const VNNI: bool> {
    sums: Sums<V, 1, 1>,
    prefetcher: &'a mut Prefetcher,
    format: PhantomData<F>,
}

impl<V: Integers, F: Format, const VNNI: bool> Sink<V> for Multiplier<'_, V, F, VNNI> {
    #[inline(always)]
    unsafe fn take<const QUADS: usize>(
        &mut self,
        group: usize,
        mut quads: [V; QUADS],
        scales: V,
        place: usize,
    ) {
        for at in 0..QUADS {
            quads[at] = as_factor::<V, F, VNNI>(quads[at]);
        }
        let scale = [as_scale::<V, F, VNNI>(scales, place)];
        self.prefetcher.advance::<V, F>();
        self.sums.add_group::<F, VNNI>(group, quads.as_ptr().cast(), &scale);
    }
}

/// A run of blocks, with a row in each lane.
struct Turned<V> {
    quads: [[V; DEPTH]; WIDEST_RUN / 4],
    /// By group.
    scales: [[V; DEPTH]; WIDEST_RUN / 16],
    /// By block.
    factors: [[Factors<V>; DEPTH]; WIDEST_RUN / UNIT],
}

/// Keeps one block's groups, for one of the registers of rows.
struct Keeper<'a, V, F, const VNNI: bool> {
    quads: *mut [V; DEPTH],
    scales: *mut [V; DEPTH],
    depth: usize,
    prefetcher: Option<&'a mut Prefetcher>,
    format: PhantomData<F>,
}

impl<V: Integers, F: Format, const VNNI: bool> Sink<V> for Keeper<'_, V, F, VNNI> {
    #[inline(always)]
    unsafe fn take<const QUADS: usize>(
        &mut self,
        group: usize,
        quads: [V; QUADS],
        scales: V,
        place: usize,
    ) {
        for at in 0..QUADS {
            let to = self.quads.add(group * QUADS + at).cast::<V>().add(self.depth);
            to.write(as_factor::<V, F, VNNI>(quads[at]));
        }
        if let Some(prefetcher) = &mut self.prefetcher {
            prefetcher.advance::<V, F>();
        }
        if F::HAS_SCALES {
            let to = self.scales.add(group).cast::<V>().add(self.depth);
            to.write(as_scale::<V, F, VNNI>(scales, place));
        }
    }
}

/// So many of a panel's blocks from the `first` on, for `DEPTH` registers of rows from `row` on.
struct Run<'a, V> {
    panel: &'a Panel<'a>,
    turned: *mut Turned<V>,
    row: usize,
    first: usize,
    blocks: usize,
}

impl<V: Integers> Run<'_, V> {
    /// It prefetches while it turns the first `fetching` registers of rows.
    #[inline(always)]
    unsafe fn turn<F: Format, const VNNI: bool>(
        &self,
        prefetcher: &mut Prefetcher,
        fetching: usize,
    ) {
        for depth in 0..DEPTH {
            for block in 0..self.blocks {
                let (quads, scales, to) = self.parts::<F>(block);
                let prefetcher = (depth < fetching).then_some(&mut *prefetcher);
                let mut keeper =
                    Keeper::<V, F, VNNI> { quads, scales, depth, prefetcher, format: PhantomData };
                let blocks =
                    self.panel.blocks::<F>(self.row + depth * V::LANES, self.first + block);
                let factors = F::unpack(blocks, &mut keeper);
                let to = to.cast::<Factors<V>>().add(depth);
                if F::HAS_MINS {
                    to.write(factors);
                } else {
                    (&raw mut (*to).scale).write(factors.scale);
                }
            }
        }
    }

    /// Adds to the results of `TOKENS` uses from `first_use` on, and returns their number.
    #[inline(always)]
    unsafe fn patch<F: Format, const VNNI: bool, const TOKENS: usize>(
        &self,
        first_use: usize,
        results: *mut [V; DEPTH],
        mut prefetcher: Option<&mut Prefetcher>,
    ) -> usize {
        let results = &mut *results.add(first_use).cast::<[[V; DEPTH]; TOKENS]>();
        let mut inputs = [std::ptr::null(); TOKENS];
        for token in 0..TOKENS {
            inputs[token] = self.panel.input::<F>(&self.panel.uses[first_use + token], self.first);
        }
        for block in 0..self.blocks {
            let (quads, scales, factors) = self.parts::<F>(block);
            let mut sums = Sums::new(inputs);
            for group in 0..F::WEIGHTS / 4 / F::GROUP {
                if let Some(prefetcher) = &mut prefetcher {
                    prefetcher.advance::<V, F>();
                }
                sums.add_group::<F, VNNI>(group, quads.add(group * F::GROUP), scales.add(group));
            }
            sums.finish::<F>(factors, results);
            for token in 0..TOKENS {
                inputs[token] = inputs[token].add(F::WEIGHTS / UNIT);
            }
        }
        TOKENS
    }

    /// Where a block's quads, scales and factors are kept.
    #[inline(always)]
    unsafe fn parts<F: Format>(
        &self,
        block: usize,
    ) -> (*mut [V; DEPTH], *mut [V; DEPTH], *mut [Factors<V>; DEPTH]) {
        let quads = block * F::WEIGHTS / 4;
        (
            (&raw mut (*self.turned).quads).cast::<[V; DEPTH]>().add(quads),
            (&raw mut (*self.turned).scales).cast::<[V; DEPTH]>().add(quads / F::GROUP),
            (&raw mut (*self.turned).factors).cast::<[Factors<V>; DEPTH]>().add(block),
        )
    }
}
