//! Shares the work among threads: a prompt by its tokens, and a narrow batch by its cells.

use std::cell::RefCell;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::groups::{Group, segments};
use super::softmax::{self, tally_size};
use super::tiles::{Buffer, Pass, Scratch};
use super::{Attention, Kernels, LINE, Team};

/// Enough queries to pay for widening a tile, and few enough to stay in the second-level cache.
const QUERIES_PER_PASS: usize = 192;
/// A wider batch has work for every thread without a split of its cells.
const MAX_NARROW_TOKENS: usize = 64;
const MAX_SHARED_BYTES: usize = 32 << 20;

#[derive(Default)]
struct Workspace {
    scratch: Scratch,
    totals: Buffer,
    tallies: Buffer,
}

thread_local! {
    static WORKSPACE: RefCell<Workspace> = RefCell::default();
}

impl Attention {
    /// The memory that `compute` needs in common for its threads.
    pub fn shared_bytes(&self) -> usize {
        let tallies = segments(self.cells).count() * self.tokens * self.heads;
        let bytes = 4 * (tallies * tally_size(self.values.width) + LINE);
        if self.tokens <= MAX_NARROW_TOKENS && bytes <= MAX_SHARED_BYTES { bytes } else { 0 }
    }

    /// # Safety
    /// Every thread of the team calls this with the same attention, whose pointers are good for its
    /// shape, and whose widths are multiples of `LINE`. Nothing else uses its output meanwhile, nor
    /// the `shared_bytes` at `shared`.
    pub unsafe fn compute(&self, kernels: &Kernels, team: &impl Team, shared: *mut u8) {
        WORKSPACE.with_borrow_mut(|workspace| match self.shared_bytes() {
            0 => self.split_tokens(kernels, team, workspace),
            _ => {
                let shared = shared.add(shared.align_offset(4 * LINE));
                self.split_cells(kernels, team, workspace, shared.cast())
            }
        })
    }

    /// A task is a run of tokens for one KV head.
    unsafe fn split_tokens(&self, kernels: &Kernels, team: &impl Team, workspace: &mut Workspace) {
        let Workspace { scratch, totals, tallies } = workspace;
        let width = self.values.width;
        // The last tokens see the most, so they go first.
        let runs: Vec<_> = self.token_runs().rev().collect();
        for task in team.tasks(runs.len() * self.kv_heads) {
            let kv_head = task / runs.len();
            let tokens = runs[task % runs.len()].clone();
            for group in &self.groups(tokens) {
                let pass = Pass { attention: self, kernels, group, kv_heads: kv_head..kv_head + 1 };
                let size = pass.query_count() * tally_size(width);
                let totals = totals.floats(size);
                let tallies = tallies.floats(size);
                softmax::clear(totals, width);
                pass.load_queries(scratch);
                for segment in segments(group.cells.len()) {
                    pass.tally(segment, tallies, scratch, || None);
                    (kernels.merge)(totals, tallies, width);
                }
                for (total, query) in totals.chunks_mut(tally_size(width)).zip(pass.queries()) {
                    self.finish(total, query);
                }
            }
        }
    }

    /// A task is a segment of a group's cells. It takes all KV heads, which lie side by side in
    /// memory, unless that would leave threads idle. Its tallies are merged when all are done.
    unsafe fn split_cells(
        &self,
        kernels: &Kernels,
        team: &impl Team,
        workspace: &mut Workspace,
        shared: *mut f32,
    ) {
        let width = self.values.width;
        let size = tally_size(self.values.width);
        let tallies_at = |segment: usize, group: &Group, query: usize| {
            shared.add(((segment * self.tokens + group.tokens.start) * self.heads + query) * size)
        };
        let groups: Vec<_> = self.token_runs().flat_map(|tokens| self.groups(tokens)).collect();
        let mut parts = Vec::new();
        for group in &groups {
            parts.extend(segments(group.cells.len()).enumerate().map(|segment| (group, segment)));
        }
        let heads_per_task =
            (parts.len() * self.kv_heads / (4 * team.size())).clamp(1, self.kv_heads);
        let tasks_per_part = self.kv_heads.div_ceil(heads_per_task);
        // The longest go first.
        let task = |task: usize| {
            let (group, segment) = parts[parts.len() - 1 - task / tasks_per_part].clone();
            let first = task % tasks_per_part * heads_per_task;
            let kv_heads = first..self.kv_heads.min(first + heads_per_task);
            (Pass { attention: self, kernels, group, kv_heads }, segment)
        };
        let mut tasks = team.tasks(parts.len() * tasks_per_part).map(task).peekable();
        while let Some((pass, (index, segment))) = tasks.next() {
            let tallies =
                tallies_at(index, pass.group, pass.kv_heads.start * pass.queries_per_kv_head());
            let tallies = from_raw_parts_mut(tallies, pass.query_count() * size);
            let then = || tasks.peek().map(|(pass, (_, segment))| pass.prefetch(segment.start));
            pass.load_queries(&mut workspace.scratch);
            pass.tally(segment, tallies, &mut workspace.scratch, then);
        }
        team.wait();

        let total = workspace.totals.floats(size);
        for group in &groups {
            let pass = Pass { attention: self, kernels, group, kv_heads: 0..self.kv_heads };
            let segment_count = segments(group.cells.len()).count();
            for (at, query) in pass.queries().enumerate().skip(team.rank()).step_by(team.size()) {
                softmax::clear(total, width);
                for segment in 0..segment_count {
                    (kernels.merge)(
                        total,
                        from_raw_parts(tallies_at(segment, group, at), size),
                        width,
                    );
                }
                self.finish(total, query);
            }
        }
    }

    fn token_runs(&self) -> impl DoubleEndedIterator<Item = Range<usize>> {
        let length = (QUERIES_PER_PASS / self.heads_per_kv_head()).max(1);
        (0..self.tokens).step_by(length).map(move |start| start..self.tokens.min(start + length))
    }

    unsafe fn finish(&self, total: &mut [f32], (token, head): (usize, usize)) {
        let width = self.values.width;
        let output =
            from_raw_parts_mut(self.output.add((token * self.heads + head) * width), width);
        softmax::finish(total, self.sinks.map(|sinks| *sinks.add(head)), output);
    }
}
